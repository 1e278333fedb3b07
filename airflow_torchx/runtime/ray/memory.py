"""Finds and kills the replica that has used up a node's memory.

Ray's memory monitor kills only Ray's own workers. The user's program is not one, so the monitor kills every slot actor
on the node and frees nothing. The supervisors outlive their actors, and Ray's error lists the largest processes.
"""

from __future__ import annotations

import re
import threading
from typing import Any

from airflow_torchx.runtime.record import Failure, failure
from airflow_torchx.runtime.replica.run import Exit, Run
from airflow_torchx.runtime.supervisor import Supervisor

#: The topic of the order that names the node's largest process.
NODE_IS_FULL = "node_is_full"
#: The pid and the GB of the first among the "Top 10 memory users" in Ray's error.
LARGEST_PROCESS = re.compile(r"PID\s+MEM\(GB\)\s+COMMAND\W+(\d+)\s+(\d+\.\d+)")


def memory_canary() -> None:
    """Block as a Ray task until the memory monitor kills it, which reports that the node is full again."""
    threading.Event().wait()


class RaySupervisor(Supervisor):
    """Kills its replica if that holds the largest process of a full node."""

    _out_of_memory: Failure | None = None

    def _handle_order(self, run: Run, order: dict[str, Any]) -> None:
        if order["topic"] != NODE_IS_FULL:
            super()._handle_order(run, order)
        elif any(process.pid == order["pid"] for process in run.program.family()):
            message = f"killed, as its node ran out of memory and it had the largest process ({order['gb']:g} GB)"
            self._out_of_memory = failure("out_of_memory", message, exit_code=137)
            run.program.kill()

    def _report(self, ended: Exit) -> None:
        if self._out_of_memory and ended["exit_code"]:
            ended["error"] = self._out_of_memory
        self._out_of_memory = None
        super()._report(ended)
