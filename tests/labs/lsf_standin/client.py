"""Every LSF command: ``client.py SOCKET COMMAND ARG...`` hands itself to the daemon and prints the answers."""

import json
import os
import signal
import socket
import sys


def main(address, command, *args):
    # A job's signals reach its remote tasks by themselves, and blaunch waits for those to end.
    for number in (signal.SIGINT, signal.SIGTERM, signal.SIGUSR1, signal.SIGUSR2):
        signal.signal(number, signal.SIG_IGN if command == "blaunch" else signal.SIG_DFL)
    with socket.socket(socket.AF_UNIX) as daemon:
        daemon.connect(address)
        socket.send_fds(daemon, [b"."], [0, 1, 2] if command == "blaunch" else [])
        stream = daemon.makefile("rw")
        print(json.dumps([command, args, dict(os.environ), os.getcwd()]), file=stream, flush=True)
        for line in stream:
            kind, value = json.loads(line)
            if kind == "exit":
                return value
            if kind == "stdin":
                print(json.dumps(sys.stdin.read()), file=stream, flush=True)
            else:
                print(value, file=getattr(sys, kind), flush=True)
    return 255


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
