# Takes its time over SIGTERM.
trap 'sleep 2; echo saved after SIGTERM; exit 0' TERM
echo "training as $$"
while :; do sleep 0.2 & wait; done
