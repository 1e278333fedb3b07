#!/bin/bash
#SBATCH --nodes=2 --ntasks-per-node=1 --cpus-per-task=2 --gres=gpu:1 --mem=200M --time=10
env -0 >script.env
srun --nodes=1 --ntasks=1 --nodelist="$SLURMD_NODENAME" env -0 >step.env
