#!/bin/bash
next=$(sbatch --parsable --hold --output=/dev/null "$0")
echo "$next" >../next
