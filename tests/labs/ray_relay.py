"""The way into the Ray lab: `ray_relay.py FD`, run inside it with a listening socket that was made outside."""

import socket
import sys
from contextlib import suppress
from threading import Thread


def pump(source, sink):
    with suppress(OSError):
        while data := source.recv(1 << 16):
            sink.sendall(data)
    with suppress(OSError):
        sink.shutdown(socket.SHUT_RDWR)


def relay(client):
    with suppress(OSError), client, socket.create_connection(("ray-head", 8265), timeout=5) as dashboard:
        dashboard.settimeout(None)
        for end in (client, dashboard):
            end.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        Thread(target=pump, args=(client, dashboard), daemon=True).start()
        pump(dashboard, client)


if __name__ == "__main__":
    listener = socket.socket(fileno=int(sys.argv[1]))
    while True:
        Thread(target=relay, args=(listener.accept()[0],), daemon=True).start()
