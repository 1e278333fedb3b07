"""``res.py HOST UID COMMAND...`` runs one task under a host's name, and adopts whatever the task leaves behind."""

import contextlib
import ctypes
import os
import signal
import socket
import sys

CLONE_NEWUTS = 0x04000000
PR_SET_CHILD_SUBREAPER = 36


def descendants(root):
    """The live processes below ``root``, parents first."""
    children = {}
    for pid in filter(str.isdigit, os.listdir("/proc")):
        with contextlib.suppress(OSError, ValueError), open(f"/proc/{pid}/stat") as stat:
            state, parent = stat.read().rpartition(")")[2].split()[:2]
            if state != "Z":
                children.setdefault(int(parent), []).append(int(pid))
    found = [root]
    for pid in found:
        found += children.get(pid, [])
    return found[1:]


def signal_below(root, number):
    for pid in descendants(root):
        with contextlib.suppress(ProcessLookupError):
            os.kill(pid, number)


def main(host, uid, *command):
    libc = ctypes.CDLL(None, use_errno=True)
    if libc.unshare(CLONE_NEWUTS) or libc.prctl(PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0):
        raise OSError(ctypes.get_errno(), "cannot give the task a host of its own")
    socket.sethostname(host)
    if int(uid) != os.getuid():
        os.setgroups([])
        os.setgid(int(uid))
        os.setuid(int(uid))
    task = os.posix_spawnp(command[0], command, os.environ, setsid=True, setsigdef=signal.valid_signals())
    while (ended := os.wait())[0] != task:
        pass
    with contextlib.suppress(ChildProcessError):
        while True:
            if not os.waitpid(-1, os.WNOHANG)[0]:
                signal_below(os.getpid(), signal.SIGKILL)
    code = os.waitstatus_to_exitcode(ended[1])
    return code if code >= 0 else 128 - code


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
