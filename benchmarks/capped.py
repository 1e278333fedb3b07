"""40 mapped tasks with `retries=0` through real Airflow, on real Slurm whose QOS has `MaxSubmitJobsPerUser=5`.

Each job lasts 10 s. Three in four tasks are deferrable, and all have the default `poll_interval`. Runs are counted from
the marks that the jobs leave, and commands from the lab's journal.
"""

from __future__ import annotations

import time
from collections import Counter

from benchmarks.stack import start_stack
from benchmarks.table import Row
from tests.labs.slurm_limits import ENFORCED, add_qos

TASKS, CAP, SECONDS = 40, 5, 10


def measure() -> list[Row]:
    with start_stack(conf=ENFORCED) as stack:
        marks = stack.folder / "marks"
        add_qos(stack.slurm, "capped", f"MaxSubmitJobsPerUser={CAP}")
        stack.add_dags("capped", {"tasks": TASKS, "seconds": SECONDS, "marks": str(marks)})
        with stack.slurm.recording() as calls:
            run = stack.airflow.trigger("capped")
            started = time.monotonic()
            run.wait(timeout=3600)
            seconds = time.monotonic() - started
        query = "select count(*) from task_instance where dag_id = 'capped' and state = 'success' and try_number = 1"
        ((succeeded,),) = stack.airflow.sql(query)
        once = list(Counter(marks.read_text().split()).values()).count(1)
    commands = Counter(call.split()[0] for call in calls)
    what = f"{TASKS} tasks under a cap of {CAP}"
    return [
        Row(f"{what}: succeeded in their first try", str(succeeded), str(TASKS), succeeded == TASKS),
        Row(f"{what}: ran exactly once", str(once), str(TASKS), once == TASKS),
        Row(
            f"{what}: `sbatch` calls for each task",
            f"{commands['sbatch'] / TASKS:.1f} (and {commands['squeue']} `squeue` in all, over {seconds:.0f} s)",
            "at most 3",
            commands["sbatch"] <= 3 * TASKS,
        ),
    ]
