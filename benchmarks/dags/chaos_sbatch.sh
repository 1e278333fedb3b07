#!/bin/sh
# Runs in place of sbatch. If the job has a file in $FAULTS, that fault strikes, once.
for last; do :; done
if [ -f "$last" ]; then script=$(cat "$last"); else script=$(cat); fi
submit() { printf '%s\n' "$script" | "$REAL" --parsable; }
file=$FAULTS/$(printf '%s\n' "$script" | grep -o -m1 'task[0-9]\{4\}' | head -1)
fault=$(cat "$file" 2>/dev/null) && rm "$file"
case $fault in
never) ;;
queued) submit >/dev/null ;;
late) (sleep 3 && submit) >/dev/null 2>&1 </dev/null & ;;
killed)
    submit >/dev/null
    touch "$file.waiting"
    while [ -e "$file.waiting" ]; do sleep 0.2; done
    ;;
*)
    submit
    exit
    ;;
esac
echo "sbatch: error: Batch job submission failed: Socket timed out on send/recv operation" >&2
exit 1
