# One item of 500. Two of them have the job preempted, and one runs into the time limit. Each does so once, and then
# behaves like a trainer: it writes a result, and exits with 0 when it is signalled.
echo "$1 $SLURM_JOB_ID" >>starts
if [[ $1 == @(100|250|400) ]] && mkdir "once.$1" 2>/dev/null; then
    echo '"partial"' >"$TORCHX_RESULT_FILE"
    trap 'exit 0' TERM
    if [[ $1 == 400 ]]; then
        exec python3 -c 'import signal, time; signal.signal(signal.SIGUSR1, lambda *_: exit(0)); time.sleep(600)'
    fi
    sbatch --partition=urgent --nodes=2 --exclusive --output=/dev/null --wrap=true
    while :; do sleep 600 & wait; done
fi
echo "{\"item\": $1, \"job\": $SLURM_JOB_ID}" >"$TORCHX_RESULT_FILE"
