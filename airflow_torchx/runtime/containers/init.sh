# The first process in a container. It runs the program, and ties the container's life to the supervisor's.
# Arguments: ENV_FILE HOLD_FILE FOLDER PROGRAM [ARG...]

# The supervisor signals the program itself. If a scheduler's signal killed this shell, the container would end.
trap : HUP INT USR1 USR2
trap ': >"$2"' TERM

# The supervisor holds our input open. When it is killed, nobody else would stop a container that a daemon owns.
exec 3<&0 </dev/null
(
    trap '' HUP INT TERM USR1 USR2
    read -r _ <&3
    kill -KILL $$
) >/dev/null 2>&1 &
watchdog=$!
exec 3<&-

(
    if ! cd -- "$3" 2>/dev/null; then
        printf "workdir='%s' is not a folder in the container; mount it, or use workspace\n" "$3" >&2
        exit 1
    fi
    . "$1"
    __torchx_program=$4
    shift 4
    if ! command -v -- "$__torchx_program" >/dev/null; then
        if [ ! -f "./$__torchx_program" ]; then
            printf "'%s' was not found in the image; install it there\n" "$__torchx_program" >&2
            exit 127
        fi
        __torchx_program=./$__torchx_program
    fi
    exec "$__torchx_program" "$@"
)
code=$?

# A shell around the trainers dies of SIGTERM at once. The container must last until they have saved,
# and the supervisor has taken this file away. A scheduler's next signal must not end the wait.
trap '' HUP INT TERM USR1 USR2
while [ -e "$2" ] && sleep 1; do :; done
kill -KILL "$watchdog"
exit "$code"
