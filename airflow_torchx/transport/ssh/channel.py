"""A command that runs on the login node, with its input and output, whichever SSH client carries them."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import NamedTuple

#: The number of bytes at the end of a stream that are kept to explain a failure.
TAIL = 2000


class ChannelExit(NamedTuple):
    #: The command's exit code, or None if the connection ended without one.
    status: int | None
    stderr: bytes = b""
    #: The client's explanation, if there is no exit code.
    why: str = "by the other side"
    #: The client could not log in, as its credentials or the host's key were refused.
    refused: bool = False


class Channel(ABC):
    def __init__(self, on_output: Callable[[bytes], None], on_end: Callable[[ChannelExit], None]) -> None:
        self._on_output, self._on_end = on_output, on_end

    @property
    @abstractmethod
    def descriptor(self) -> int | None:
        """The descriptor of the socket whose closing ends the command, while it is open."""

    @abstractmethod
    async def open(self, command: str) -> None:
        """Log in and start the command, or raise ``LoginRefused`` or ``ClusterUnreachable``."""

    @abstractmethod
    def write(self, data: bytes) -> None:
        """Send to the command's input. Once that is closed, the data is dropped."""

    @abstractmethod
    def abort(self) -> None:
        """Drop the connection at once. It is no error if there is none."""
