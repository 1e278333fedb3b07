#!/bin/bash
#SBATCH --job-name=mine
echo "$SLURM_JOB_NAME $PWD $(pwd -P) $SLURM_SUBMIT_DIR $((SLURM_TASK_PID == $$))" >place
printf '<%s>' "$@" >arguments
echo "$0" >own-path
squeue --noheader --jobs="$SLURM_JOB_ID" --format='%j %o %Z' >in-the-queue
umask >umask
ulimit -Sa >soft-limits
ulimit -Ha >hard-limits
grep ^SigBlk /proc/self/status >blocked-signals
# SIGINT is left out. The lab starts slurmd in a shell's background, where it is ignored, and Slurm 26.05 hands that on.
echo $((0x$(awk '/^SigIgn/ {print $2}' /proc/self/status) & ~2)) >ignored-signals
ls /proc/self/fd >descriptors
for number in 0 1 2; do
    kind=$(stat --dereference --format=%F "/proc/$$/fd/$number")
    echo "${kind/empty /}" >"descriptor-$number"
done
