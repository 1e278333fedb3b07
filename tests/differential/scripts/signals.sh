#!/bin/bash
# The shell is sent the signal $1. Its child and its step note any that reaches them, and save when they are asked.
export signal=$1
trainer='trap "echo $0 >>received" $signal; touch $0.ready; until [ -e save ]; do sleep 0.1; done; touch $0.saved'
bash -c "$trainer" child &
srun bash -c "$trainer" step &
trap 'echo shell >>received; touch save' "$signal"
until [ -e child.ready ] && [ -e step.ready ]; do sleep 0.1; done
scancel --batch --signal="$signal" "$SLURM_JOB_ID"
until wait; do :; done
