#!/bin/bash
#SBATCH --job-name=spirals
#SBATCH --ntasks=1
#SBATCH --time=30
#SBATCH --output=%x-%j.out

srun python3 train.py
