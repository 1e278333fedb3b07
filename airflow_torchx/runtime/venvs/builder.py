"""The program that finds an environment or starts its build. The job's own Python runs it, after ``cfg["setup"]``.

A build is a process of its own, so it outlives a dropped connection, and goes on for the others who wait for it.
"""

from __future__ import annotations

import contextlib
import hashlib
import json
import os
import platform
import sys
import threading
import time
from typing import TypedDict

from airflow_torchx.runtime.plan import RequirementsPlan
from airflow_torchx.runtime.text import Redactor, to_bytes
from airflow_torchx.runtime.venvs import builds, indexes, waiting
from airflow_torchx.runtime.venvs.builds import Build


class BuildRequest(TypedDict):
    """What this program reads from its input."""

    requirements: RequirementsPlan
    secrets: list[str]
    #: The container image that it runs in.
    image: str | None
    #: Variables for the build, unless it has its own of those names.
    defaults: dict[str, str]


def start(request: BuildRequest) -> waiting.Started:
    """Return the build that is ready or running, and start one if there is none."""
    folder = f"{request['requirements']['folder']}/{_python_name(request)}"
    os.makedirs(folder, exist_ok=True)
    with contextlib.suppress(OSError):  # So that `gc` sees it as in use.
        os.utime(folder)
    last = Build.last(folder)
    state = last.state() if last else None
    if last and (state == builds.RUNNING or (state == builds.READY and last.is_intact())):
        return waiting.Started(path=last.path, ready=state == builds.READY)
    build = last.next() if last else Build(f"{folder}/1")
    _detach(request, build)
    return waiting.Started(path=build.path, ready=False)


def _keeps_base(request: BuildRequest) -> bool:
    """Return whether this Python's own packages count as installed. Those of a login node may be missing on others."""
    return bool(request["requirements"]["on_ray"] or request["image"])


def _python_name(request: BuildRequest) -> str:
    """Return a name for this Python and its platform. Only with the same can an environment be shared."""
    place = [os.path.realpath(sys.executable), os.path.realpath(sys.prefix), _libc(), request["image"]]
    if _keeps_base(request):
        names = [name for folder in filter(os.path.isdir, sys.path) for name in os.listdir(folder)]
        place += sorted(name for name in names if name.endswith((".dist-info", ".egg-info")))
    digest = hashlib.sha256(json.dumps(place).encode()).hexdigest()[:8]
    return f"{sys.implementation.cache_tag}-{sys.platform}-{platform.machine()}-{digest}"


def _libc() -> str | None:
    with contextlib.suppress(OSError, ValueError):
        return os.confstr("CS_GNU_LIBC_VERSION")
    return None


def _detach(request: BuildRequest, build: Build) -> None:
    """Run the build in the background, unless another process claims it first. Return once one has."""
    reading, writing = os.pipe()
    if os.fork():
        os.close(writing)
        with open(reading) as pipe:
            if problem := pipe.read():
                raise OSError(*json.loads(problem))
        return
    try:
        os.setsid()
        for descriptor in (0, 1, 2):
            os.dup2(os.open(os.devnull, os.O_RDWR), descriptor)
        with open(writing, "w") as pipe:
            try:
                claimed = build.claim()
            except OSError as error:
                claimed = False
                json.dump([error.errno, error.strerror, error.filename], pipe)
        if claimed:
            _run(request, build)
    finally:
        os._exit(0)


def _run(request: BuildRequest, build: Build) -> None:
    # Every replica runs this program, and few of them build.
    from airflow_torchx.runtime.venvs.install import CommandFailed, Installer

    os.environ.update({**request["defaults"], **os.environ})
    threading.Thread(target=_send_heartbeats, args=(build,), daemon=True).start()
    passwords = [value for name, value in os.environ.items() if name.startswith("UV_") and name.endswith("_PASSWORD")]
    redactor = Redactor(filter(None, [*request["secrets"], *passwords]))
    unwritten = bytearray()

    def log(line: str) -> None:
        unwritten.extend(to_bytes(indexes.without_credentials(redactor.text(line)) + "\n"))
        with contextlib.suppress(OSError), open(build.log, "ab", buffering=0) as file:
            del unwritten[: file.write(unwritten)]

    try:
        log(f"Building with Python {platform.python_version()} ({sys.executable}) on {platform.node()}")
        Installer(request["requirements"], build, log).install(keep_base=_keeps_base(request))
        return build.end(builds.READY)
    except InterruptedError:
        return build.end(builds.KILLED)
    except CommandFailed:
        pass
    except Exception as error:
        log(f"error: {error}")
    build.discard()  # On a full disk, this makes room for the log and the outcome.
    log("")
    return build.end(builds.FAILED)


def _send_heartbeats(build: Build) -> None:
    while True:
        time.sleep(builds.HEARTBEAT)
        build.heartbeat()


def main(arguments: list[str]) -> int:
    """With ``start``, print what ``start`` returns. With ``wait``, wait for the environment and print its folders."""
    request: BuildRequest = json.loads(sys.stdin.buffer.read())
    try:
        if arguments == ["start"]:
            print(f"\n{json.dumps(start(request))}")
        else:
            venv = waiting.wait(lambda: start(request), waiting.progress, lambda line: print(line, file=sys.stderr))
            sys.stdout.buffer.write(os.fsencode(f"\n{venv}\n{builds.site_packages(venv)}"))
    except (OSError, waiting.BuildError) as error:
        # Named as an exception, this line is taken for the job's cause, and not the first of uv's several.
        print(type(error).__name__ + ":", str(error).partition("\n")[0], file=sys.stderr)
        return 1
    return 0
