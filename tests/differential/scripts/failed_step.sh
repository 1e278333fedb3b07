#!/bin/bash
srun sh -c 'exit 4'
echo "$?" >step-status
