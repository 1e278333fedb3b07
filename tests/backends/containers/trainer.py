"""Says which signals reach it, and takes its time over the last one."""

import signal
import time

if __name__ == "__main__":
    awaited = {signal.SIGUSR1, signal.SIGTERM}
    signal.signal(signal.SIGUSR1, lambda *_: None)  # Only a process with a handler is asked to save.
    signal.pthread_sigmask(signal.SIG_BLOCK, awaited)
    print("training as rank 0")
    while signal.sigwait(awaited) == signal.SIGUSR1:
        print("asked to save")
    time.sleep(2)
    print("saved after SIGTERM")
