# Becomes COMMAND. Replica 0 first runs the bash lines in SETUP.
# Arguments: REPLICA SETUP -- COMMAND...
__torchx_replica=$1 __torchx_setup=$2 __torchx_command=("${@:4}")
set --
if [[ $__torchx_replica == 0 ]]; then
    trap '__torchx_code=$?; echo "SlurmRay.head_setup failed: $BASH_COMMAND" >&2; exit $((__torchx_code ? __torchx_code : 1))' EXIT
    set -e
    . "$__torchx_setup"
    trap - EXIT
fi
exec -- "${__torchx_command[@]}"
