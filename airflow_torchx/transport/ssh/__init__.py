"""The transport over SSH. One Python on the login node serves all of a process's calls, over one connection."""

import logging
import warnings

with warnings.catch_warnings():
    warnings.filterwarnings("ignore", module=r"asyncssh\.")  # It imports ciphers that cryptography has deprecated.
    from airflow_torchx.transport.ssh.transport import SshTransport

__all__ = ["SshTransport"]

# At INFO, it would put every step of every login in the task's log.
logging.getLogger("asyncssh").setLevel(logging.getLogger("asyncssh").level or logging.WARNING)
