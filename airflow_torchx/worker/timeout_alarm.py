"""The SIGALRM by which Airflow enforces ``execution_timeout``."""

import signal
from contextlib import suppress
from typing import NoReturn

from airflow.sdk.exceptions import AirflowTaskTimeout

from airflow_torchx._compat.task import is_timeout_handler


def install_silent_handler() -> None:
    """Replace Airflow's handler, which logs before it raises and so deadlocks if it interrupts a write to the log."""

    def time_out(*_: object) -> NoReturn:
        raise AirflowTaskTimeout("The task ran past its execution_timeout")

    if is_timeout_handler(signal.getsignal(signal.SIGALRM)):
        with suppress(ValueError):  # Only the main thread may set a handler, and only there does one run.
            signal.signal(signal.SIGALRM, time_out)


def bring_forward(seconds: float) -> None:
    if seconds < signal.getitimer(signal.ITIMER_REAL)[0]:
        signal.setitimer(signal.ITIMER_REAL, seconds)


def switch_off() -> None:
    signal.setitimer(signal.ITIMER_REAL, 0)
