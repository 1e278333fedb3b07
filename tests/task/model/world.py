"""Processes that stop before each of their steps, and the clock that they share."""

import math

from greenlet import getcurrent, greenlet

#: Steps in one stretch of time. More means a loop that never sleeps, and Hypothesis outlasts pytest's timeout.
MOST_STEPS = 20_000


class Crash(BaseException):
    """SIGKILL. Every later step of the process raises it too, so no handler leaves a trace."""


class Process(greenlet):
    def __init__(self, run, wakes_at):
        super().__init__(run)
        self.wakes_at, self.crashed, self.handler = wakes_at, False, None

    def signal(self, handler):
        """Have the process call `handler` before its next step."""
        self.wakes_at, self.handler = 0, handler

    def crash(self):
        self.crashed = True
        self.throw(Crash) if self else self.throw()


class World:
    """It also stands in for the `time` module. Steps take no time, so processes interleave in any order."""

    def __init__(self):
        self.now, self.processes = 0.0, []

    def time(self):
        return self.now

    monotonic = time

    def sleep(self, seconds):
        process = getcurrent()
        if process.crashed:
            raise Crash
        # As on a real clock, even a pause that is lost in rounding takes some time.
        process.wakes_at = max(self.now + seconds, math.nextafter(self.now, math.inf)) if seconds else self.now
        process.parent.switch()
        handler, process.handler = process.handler, None
        if handler:
            handler()

    def step(self):
        self.sleep(0)

    def spawn(self, work):
        def run():
            try:
                work()
            except Crash:
                return

        self.processes.append(Process(run, self.now))
        return self.processes[-1]

    def advance(self, process, steps):
        """Let one process take some steps. The others only move while it sleeps."""
        for _ in range(steps):
            if not process.dead and process.wakes_at > self.now:
                self.pass_time(process.wakes_at - self.now, but=process)
            if not process.dead:
                process.switch()

    def pass_time(self, seconds, but=None):
        end, steps = self.now + seconds, 0
        while due := [each for each in self.processes if not each.dead and each is not but and each.wakes_at <= end]:
            steps += 1
            assert steps <= MOST_STEPS, "a process spins"
            process = min(due, key=lambda each: each.wakes_at)
            self.now = max(self.now, process.wakes_at)
            process.switch()
        self.now = end

    def end(self):
        for process in self.processes:
            process.crash()
