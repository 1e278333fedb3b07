"""A stand-in for Docker that isolates nothing, but owns its containers as a daemon does: they outlive their client.

Run as a program, this file is the client.
"""

import json
import os
import signal
import socket
import subprocess
import sys
import threading
from contextlib import suppress


class Engine:
    def __init__(self, address):
        self.commands = []
        self.containers = []
        self._listener = socket.socket(socket.AF_UNIX)
        self._listener.bind(address)
        self._listener.listen()
        threading.Thread(target=self._accept, daemon=True).start()

    @property
    def running(self):
        return [container for container in self.containers if container.returncode is None]

    def close(self):
        self._listener.shutdown(socket.SHUT_RDWR)
        self._listener.close()
        for container in self.running:
            os.killpg(container.pid, signal.SIGKILL)

    def _accept(self):
        with suppress(OSError):
            while True:
                threading.Thread(target=self._serve, args=self._listener.accept()[:1], daemon=True).start()

    def _serve(self, client):
        message, streams, _, _ = socket.recv_fds(client, 1 << 16, 3)
        words, code = json.loads(message), 0
        self.commands.append(words)
        if words[0] == "run":
            script = words[words.index("--entrypoint=/bin/sh") + 2 :]
            pipes = dict(zip(("stdin", "stdout", "stderr"), streams, strict=True))
            container = subprocess.Popen(
                ["/bin/sh", *script], env={"PATH": os.defpath}, start_new_session=True, **pipes
            )
            self.containers.append(container)
            code = container.wait()
            with suppress(ProcessLookupError):  # A container ends with its first process.
                os.killpg(container.pid, signal.SIGKILL)
        for stream in streams:
            os.close(stream)
        with suppress(OSError), client:
            client.send(bytes([code if code >= 0 else 128 - code]))


if __name__ == "__main__":
    with socket.socket(socket.AF_UNIX) as daemon:
        daemon.connect(sys.argv[1])
        socket.send_fds(daemon, [json.dumps(sys.argv[2:]).encode()], [0, 1, 2])
        sys.exit(daemon.recv(1)[0])
