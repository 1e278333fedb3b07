"""Save on SIGUSR1 and exit, as Megatron does."""

import os
import signal

signal.signal(signal.SIGUSR1, lambda *_: None)  # Only a process with a handler is asked to save.
signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGUSR1])
print(f"rank {os.environ['RANK']} is training\n", end="")
signal.sigwait([signal.SIGUSR1])
print(f"rank {os.environ['RANK']} saved\n", end="")
