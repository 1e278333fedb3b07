#!/usr/bin/env python3
#SBATCH --output=out
import sys

print(sys.argv[1:], repr(sys.stdin.read()))
sys.exit(3)
