# One item of 500. Item 10 runs into the time limit, and items 200 and 400 have the job preempted, once each.
# From then until the job ends, every item behaves like a trainer: it writes a result, and exits with 0 at a signal.
echo "$1 $SLURM_JOB_ID" >>starts
if [[ $1 == @(10|200|400) && ! -e once.$1 ]] && mkdir "interrupted.$SLURM_JOB_ID" 2>/dev/null; then
    touch "once.$1"
    [[ $1 == 10 ]] || sbatch --partition=urgent --nodes=2 --exclusive --output=/dev/null --wrap=true
fi
if [[ -e interrupted.$SLURM_JOB_ID ]]; then
    echo '"partial"' >"$TORCHX_RESULT_FILE"
    exec python3 -c '
import signal, time
for number in signal.SIGUSR1, signal.SIGTERM:
    signal.signal(number, lambda *_: (time.sleep(0.5), exit(0)))
time.sleep(600)'
fi
echo "{\"item\": $1, \"job\": $SLURM_JOB_ID}" >"$TORCHX_RESULT_FILE"
