"""SIGTERM as an exception. Airflow calls ``on_kill`` from its signal handler, and then lets ``execute`` run on."""

from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager


class Killed(BaseException):
    """The worker got SIGTERM. SIGKILL may follow in five seconds."""


class KillSwitch:
    """Raises ``Killed`` in the task, once, at a moment when that is safe."""

    def __init__(self) -> None:
        self._armed = self._pulled = self._fired = False

    def pull(self) -> None:
        self._pulled = True
        self._fire()

    @contextmanager
    def armed(self, armed: bool = True) -> Iterator[None]:
        """Let ``pull`` raise ``Killed`` within the block."""
        before, self._armed = self._armed, armed
        try:
            self._fire()
            yield
        finally:
            self._armed = before
        self._fire()

    def held(self) -> AbstractContextManager[None]:
        """Delay ``Killed`` until the block ends. An interrupted request to Airflow leaves its reply to the next."""
        return self.armed(False)

    def _fire(self) -> None:
        if self._armed and self._pulled and not self._fired:
            self._fired = True
            raise Killed
