#!/bin/sh
# A job that a test steers through the folder $1. It leaves its own marks there, and prints numbered lines.
folder=$1
echo "start $TORCHX_JOB_ID $TORCHX_CHECKPOINT_DIR" >>"$folder/marks"
trap 'echo "end $TORCHX_JOB_ID" >>"$folder/marks"' EXIT
trap 'echo told to stop; exit 143' TERM
[ -z "$TOKEN" ] || echo "the token is $TOKEN"
line=0
while :; do
    # Read before the lines, so that all that were asked for come before the end.
    code=$(cat "$folder/exit" 2>/dev/null)
    read -r wanted <"$folder/lines"
    while [ "$line" -lt "${wanted:-0}" ]; do
        line=$((line + 1))
        echo "line $line."
    done
    [ -z "$code" ] || break
    sleep 0.5
done
rm "$folder/exit"
echo '"done"' >"$TORCHX_RESULT_FILE"
exit "$code"
