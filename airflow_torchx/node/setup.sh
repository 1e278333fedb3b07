# Runs a job's `setup` lines, sets its own variables over what they did, and becomes its program.
# Arguments: SETUP_FILE ENV_FILE PROGRAM [ARG...]
__torchx_setup=$1 __torchx_env=$2 __torchx_command=("${@:3}")
set -- # `source activate` would take our arguments for its own.

# Only a login shell has `module`.
if ! type module >/dev/null 2>&1; then
    for __torchx_init in /etc/profile.d/{modules,lmod,z00_lmod}.sh; do
        if [[ -r $__torchx_init ]]; then . "$__torchx_init" >/dev/null 2>&1; break; fi
    done
fi

trap '__torchx_failed=${__torchx_failed:-$BASH_COMMAND}' ERR
trap '__torchx_code=$?; echo "cfg[\"setup\"] failed: ${__torchx_failed:-$BASH_COMMAND}" >&2; exit $((__torchx_code ? __torchx_code : 1))' EXIT
set -e
. "$__torchx_setup"
set +eux
trap - ERR EXIT

. "$__torchx_env"
if [[ -f ./${__torchx_command[0]} && ${__torchx_command[0]} != */* ]] && ! type -P -- "${__torchx_command[0]}" >/dev/null; then
    __torchx_command[0]=./${__torchx_command[0]}
fi
exec -- "${__torchx_command[@]}"
