#!/bin/bash
# The filter is slower than the script, and the upload needs a moment after SIGTERM.
exec > >(sleep 2; tee filtered)
echo "the last line"
bash -c 'trap "sleep 1; touch uploaded; exit" TERM; touch uploading; while :; do sleep 0.1; done' >/dev/null &
until [ -e uploading ]; do sleep 0.1; done
