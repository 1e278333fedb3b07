"""Executes a batch script, with the folder, variables and files that its directives ask for.

Arguments: HEADER -- SCRIPT [ARG...], where HEADER is a JSON file of ``backends.directives.Header``.
"""

from __future__ import annotations

import collections
import json
import os
import sys

from torchx_commands import FILES, execute, fail, split_arguments


def main() -> None:
    (header_file,), command = split_arguments(sys.argv[1:])
    with open(header_file) as file:
        header = json.load(file)
    os.environ.update({**header["scheduler_env"], **dict.fromkeys(header["submit_folder"], os.getcwd())})
    if "LSB_JOBNAME" in header["scheduler_env"] and os.environ.get("LSB_JOBINDEX", "0") != "0":
        os.environ["LSB_JOBNAME"] += f"[{os.environ['LSB_JOBINDEX']}]"
    if "SLURM_TASK_PID" in os.environ:
        os.environ["SLURM_TASK_PID"] = str(os.getpid())
    if header["truncate"]:  # Our own log is appended to, and the script's srun would inherit that.
        os.environ.pop("SLURM_OPEN_MODE", None)
    variables = collections.defaultdict(str, os.environ)
    paths = {
        name: header[name].format_map(variables) for name in ("chdir", "stdin", "stdout", "stderr") if header[name]
    }
    try:
        if "chdir" in paths:
            os.chdir(paths["chdir"])
            os.environ["PWD"] = os.getcwd()
        if "stdin" in paths:
            os.dup2(os.open(paths["stdin"], os.O_RDONLY), 0)
        for stream in ("stdout", "stderr"):
            named = stream if stream in paths else "stdout"
            if named in paths:
                _link_copy(stream, os.path.abspath(paths[named]), truncate=named in header["truncate"])
    except OSError as error:
        fail(f"the script's directives name {error.filename!r}: {error.strerror}", 1)
    try:
        execute(command)
    except OSError as error:
        fail(f"cannot run the script ({error.strerror}); check its #! line", 126)


def _link_copy(stream: str, path: str, *, truncate: bool) -> None:
    """Create the link through which the supervisor copies the redacted output to ``path``."""
    link = os.path.join(os.path.dirname(FILES), f"{stream}.copy")
    rerun = os.path.islink(link)
    os.makedirs(os.path.dirname(path), exist_ok=True)
    open(path, "w" if truncate and not rerun else "a").close()
    if rerun:
        os.unlink(link)
    os.symlink(path, link)


if __name__ == "__main__":
    main()
