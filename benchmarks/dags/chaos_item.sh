#!/bin/sh
# chaos_item.sh MARKS ITEM: one item of a sweep, which marks what it does as chaos_job.sh does. Item 0 fails once.
mark() { echo "$1 $SLURM_JOB_ID.$item" >>"$marks"; }
marks=$1 item=$2
mark start
echo "line $SLURM_JOB_ID.$item;"
mark printed
sleep 0.5
mark end
[ "$item" != 0 ] || [ "$(grep -c '^start .*\.0$' "$marks")" != 1 ]
