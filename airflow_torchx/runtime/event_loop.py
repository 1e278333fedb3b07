"""The event loop of the leader and the supervisors. asyncio would double their memory and their start-up time."""

from __future__ import annotations

import os
import selectors
import signal
import time
from collections.abc import Callable, Iterable

#: Signals that ask a job to end, and signals that are meant for the program.
ENDING_SIGNALS = (signal.SIGTERM, signal.SIGINT, signal.SIGHUP)
USER_SIGNALS = (signal.SIGUSR1, signal.SIGUSR2)


class Loop:
    def __init__(self, signals: Iterable[int], on_signal: Callable[[int], None]) -> None:
        #: Seconds for which this process has been awake. Time spent suspended counts towards no limit.
        self.now = 0.0
        self._last_run = time.monotonic()
        self._selector = selectors.DefaultSelector()
        self._on_signal = on_signal
        self._signals, wake = os.pipe()
        os.set_blocking(wake, False)
        os.set_blocking(self._signals, False)
        signal.set_wakeup_fd(wake, warn_on_full_buffer=False)
        for number in (*signals, signal.SIGCHLD):
            signal.signal(number, lambda *_: None)
        self.watch(self._signals, self.deliver_signals)

    def watch(self, descriptor: int, on_ready: Callable[[], None]) -> None:
        self._selector.register(descriptor, selectors.EVENT_READ, on_ready)

    def forget(self, descriptor: int) -> None:
        self._selector.unregister(descriptor)

    def run_once(self, timeout: float) -> None:
        """Wait for input, a signal or a child's exit, for at most ``timeout`` seconds, and handle what came."""
        ready = self._selector.select(timeout)
        previous, self._last_run = self._last_run, time.monotonic()
        self.now += min(self._last_run - previous, timeout + 1)
        for key, _ in ready:
            if self._selector.get_map().get(key.fd) is key:
                key.data()

    def deliver_signals(self) -> None:
        try:
            numbers = os.read(self._signals, 256)
        except BlockingIOError:
            return
        for number in numbers:
            if number != signal.SIGCHLD:
                self._on_signal(number)
