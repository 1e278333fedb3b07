# Runs a user's bash lines, sets the job's own variables over what they did, and becomes its program.
# Arguments: NAME SETUP_FILE ENV_FILE PROGRAM [ARG...], where NAME is for messages and ENV_FILE may be empty.
__torchx_name=$1 __torchx_setup=$2 __torchx_env=$3 __torchx_command=("${@:4}")
set -- # `source activate` would take our arguments for its own.

# A job that inherits nothing of `module` gets it as a login shell would.
if ! type module >/dev/null 2>&1; then
    for __torchx_init in /etc/profile.d/{modules,lmod,z00_lmod}.sh; do
        if [[ -r $__torchx_init ]]; then . "$__torchx_init" >/dev/null 2>&1; break; fi
    done
fi

__torchx_fail() {
    trap - EXIT
    echo "$__torchx_name failed: $2" >&2
    exit $(($1 ? $1 : 1))
}
# `set -e` would also stop at a harmless line inside ~/.bashrc or `conda activate`.
trap '__torchx_code=$?; [[ $BASH_SOURCE != "$__torchx_setup" ]] || __torchx_fail $__torchx_code "$BASH_COMMAND (line $LINENO)"' ERR
trap '__torchx_fail $? "it ended its shell"' EXIT
. "$__torchx_setup"
__torchx_code=$?
set +eux
trap - ERR EXIT
((__torchx_code == 0)) || __torchx_fail $__torchx_code "its last line returned $__torchx_code"

[[ -z $__torchx_env ]] || . "$__torchx_env"
if [[ -f ./${__torchx_command[0]} && ${__torchx_command[0]} != */* ]] && ! type -P -- "${__torchx_command[0]}" >/dev/null; then
    __torchx_command[0]=./${__torchx_command[0]}
fi
exec -- "${__torchx_command[@]}"
