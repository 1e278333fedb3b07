#!/bin/sh
# chaos_job.sh MARKS SECONDS CODE REPLICA: print a few lines a second, mark each in the file MARKS, and exit with CODE.
# A second replica only waits as long.
[ "$4" = 0 ] || exec sleep "$2"
mark() { echo "$1 $SLURM_JOB_ID.$line" >>"$marks"; }
marks=$1 line=0
mark start
trap 'mark end' EXIT
trap 'exit 143' TERM
second=0
while :; do
    for _ in 1 2 3; do
        line=$((line + 1))
        echo "line $SLURM_JOB_ID.$line;"
        mark printed
    done
    [ "$second" -lt "$2" ] || exit "$3"
    second=$((second + 1))
    sleep 1
done
