#!/bin/bash
#SBATCH --job-name=mine --output=%x-%j.out --error=%x.err
echo "to stdout"
echo "to stderr" >&2
srun printf 'no line end'
exit 7
