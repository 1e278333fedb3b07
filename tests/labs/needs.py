"""What each marker needs of the machine. `--leave-out-missing` leaves out what it cannot host, and says so."""

import os
import shutil
from functools import cache
from importlib.util import find_spec
from pathlib import Path

import pytest

from tests.labs import run, search_path
from tests.labs.s3 import PROVIDERS
from tests.labs.slurm import VERSIONS


def programs(*names):
    path = f"{search_path()}:/usr/sbin:/sbin"
    absent = [name for name in names if not shutil.which(name, path=path)]
    return absent and f"{', '.join(absent)} not installed"


def package(name):
    return not find_spec(name) and f"the Python package {name} is not installed"


def namespaces(*options):
    if reason := programs("unshare", "nsenter", "ip"):
        return reason
    allowed = run("unshare", *options, "--net", "--mount", "--uts", "echo", "yes", check=False)
    return not allowed and "this user may not create namespaces (run as root)"


def slurm():
    absent = [name for name, root in VERSIONS.items() if root and not Path(root, "bin/sbatch").exists()]
    reason = programs("slurmctld", "slurmd", "slurmdbd", "munged", "mariadbd", "sshd", "bindfs")
    return reason or (absent and f"Slurm {', '.join(absent)} not unpacked")


def postgres():
    return not any(Path("/usr/lib/postgresql").glob("*/bin/initdb")) and "PostgreSQL is not installed"


@cache
def missing():
    """For each marker whose tests cannot run here, the reason."""
    reasons = {
        "slurm": slurm() or namespaces(),
        "ssh": programs("sshd", "tcsh", "openssl", "setpriv") or namespaces(),
        "lsf": namespaces(*(["--map-root-user"] if os.geteuid() else [])),
        "ray": package("ray") or namespaces(),
        "services": postgres() or programs("curl", "ps"),
        "celery": package("celery") or programs("redis-server", "sudo") or namespaces(),
        "lmod": programs("/usr/share/lmod/lmod/libexec/lmod"),
        "languages": programs("gcc", "javac", "java", "rustc") or package("hydra"),
        "mpi": programs("mpirun.mpich", "mpirun.openmpi"),
        "mounts": programs("bindfs", "strace") or namespaces(),
        "s3": programs("weed", "setpriv") or (not PROVIDERS.exists() and f"{PROVIDERS} is not installed"),
        "torch": package("torch"),
        "browser": programs("chromium"),
        "apptainer": programs("apptainer", "/usr/bin/python3") or namespaces(),
        "ft": programs("ft_launcher"),
        "nsys": programs("nsys"),
    }
    return {marker: reason for marker, reason in reasons.items() if reason}


def pytest_addoption(parser):
    parser.addoption("--leave-out-missing", action="store_true", help="leave out tests that this machine cannot host")


def pytest_sessionstart(session):
    if session.config.option.leave_out_missing and os.environ.get("CI") == "true" and missing():
        raise pytest.UsageError(f"CI must run every test, but: {missing()}")


def pytest_collection_modifyitems(config, items):
    if config.option.leave_out_missing:
        left_out = {item for item in items if any(map(item.get_closest_marker, missing()))}
        config.hook.pytest_deselected(items=list(left_out))
        items[:] = [item for item in items if item not in left_out]


def pytest_terminal_summary(config, terminalreporter):
    if config.option.leave_out_missing and missing():
        terminalreporter.section("left out on this machine", yellow=True)
        for marker, reason in missing().items():
            terminalreporter.line(f"{marker} tests: {reason}")
        terminalreporter.line("On Debian, as root, `make labs` installs all of them.")
