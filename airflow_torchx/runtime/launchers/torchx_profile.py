"""Executes ``nsys profile``.

Arguments: FOLDER FILENAME [OPTION...] -- COMMAND...
"""

from __future__ import annotations

import os
import socket
import sys

from torchx_commands import FILES, execute, find_program, runnable, split_arguments


def main() -> None:
    (folder, filename, *options), command = split_arguments(sys.argv[1:])
    nsys = find_program("nsys", "Nsight Systems")
    job_folder = os.path.normpath(os.path.join(FILES, "..", "..", ".."))
    folder = os.path.join(job_folder, os.path.expanduser(folder))
    os.makedirs(folder, exist_ok=True)
    if os.environ.get("LOCAL_RANK", "0") == "0":
        print(f"Nsight Systems writes its reports to {folder} on {socket.gethostname()}", flush=True)
    else:  # Only one process of a host can sample the GPUs.
        options = [option for option in options if not option.startswith("--gpu-metrics-device")]
    output = os.path.join(folder.replace("%", "%%"), filename)
    execute([nsys, "profile", f"--output={output}", *options, *runnable(command)])


if __name__ == "__main__":
    main()
