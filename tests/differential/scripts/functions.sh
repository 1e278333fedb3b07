#!/bin/bash
declare -F >functions
greet script >greeted
srun bash -c 'greet step' >>greeted
