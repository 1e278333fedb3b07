# Runs a user's bash lines, sets the job's own variables over what they did, and executes its program.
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

# `source` returns 1 if its file ends at a false condition, such as `[ -f x ] && . x` or `[[ $- == *i* ]] || return`.
# Unlike a failed `conda activate` or a `return 1`, that is no error. So keep track of the last command that it ran.
__torchx_line='' __torchx_last=''
__torchx_track() {
    if [[ ${BASH_SOURCE[1]} == "$__torchx_setup" ]]; then
        [[ $BASH_COMMAND == "$__torchx_line" ]] || __torchx_line=$BASH_COMMAND __torchx_last=''
    elif [[ ${BASH_SOURCE[1]} != "$0" ]]; then
        case ${BASH_COMMAND%% *} in
        return) [[ $BASH_COMMAND == return ]] || __torchx_last='' ;;
        source | .) ;;
        '[' | '[[' | '(('* | test | case | type | which | hash) __torchx_last=condition ;;
        *) if [[ $BASH_COMMAND == 'command -v '* ]]; then __torchx_last=condition; else __torchx_last=''; fi ;;
        esac
    fi
}
# `set -e` would also stop at a harmless line inside ~/.bashrc or `conda activate`.
__torchx_on_error() {
    [[ ${BASH_SOURCE[1]} == "$__torchx_setup" ]] || return 0
    case "$1 $__torchx_last $BASH_COMMAND" in
    '1 condition source '* | '1 condition . '*) __torchx_last=harmless ;;
    *) __torchx_fail "$1" "$BASH_COMMAND (line $2)" ;;
    esac
}
set -T
trap '{ __torchx_track "$_"; } 2>/dev/null' DEBUG # The argument keeps $_ as it was.
trap '__torchx_on_error $? $LINENO' ERR
trap '__torchx_fail $? "it ended its shell"' EXIT
. "$__torchx_setup"
__torchx_code=$?
set +euxT
trap - DEBUG ERR EXIT
[[ $__torchx_code == 0 || $__torchx_last == harmless ]] || __torchx_fail $__torchx_code "its last line returned $__torchx_code"

[[ -z $__torchx_env ]] || . "$__torchx_env"
if [[ -f ./${__torchx_command[0]} && ${__torchx_command[0]} != */* ]] && ! type -P -- "${__torchx_command[0]}" >/dev/null; then
    __torchx_command[0]=./${__torchx_command[0]}
fi
exec -- "${__torchx_command[@]}"
