"""Airflow's four services on PostgreSQL, with real Slurm as the connection `cluster`."""

from __future__ import annotations

import json
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NamedTuple

from tests.labs import ROOT, state_dir
from tests.labs.services import AirflowLab, start_airflow
from tests.labs.slurm import SlurmLab, start_slurm

DAGS = Path(__file__).with_name("dags")
SETTINGS = {
    "AIRFLOW__CORE__PARALLELISM": "24",
    "AIRFLOW__CORE__PLUGINS_FOLDER": str(ROOT / "tests/lifecycle/plugins"),
    "AIRFLOW__TRIGGERER__TRIGGERER_HEALTH_CHECK_THRESHOLD": "15",
}


class Stack(NamedTuple):
    airflow: AirflowLab
    slurm: SlurmLab
    #: A folder that the workers and the jobs see.
    folder: Path

    def add_dags(self, name: str, plan: Any) -> None:
        """Add a file of `dags/`, which finds its plan beside it."""
        (self.airflow.dags / f"{name}.json").write_text(json.dumps(plan))
        for program in DAGS.glob(f"{name}_*"):
            shutil.copy(program, self.folder)
        self.airflow.add_dags(name, DAGS / f"{name}.py")


@contextmanager
def start_stack(**slurm_options: Any) -> Iterator[Stack]:
    """Start both. The options are those of `start_slurm`."""
    with (
        state_dir("bench") as folder,
        start_slurm(**slurm_options) as slurm,
        start_airflow(SETTINGS) as airflow,
    ):
        extra = {"scheduler": "slurm", "cfg": {"job_root": str(slurm.jobs)}}
        airflow.add_commands(slurm.bin)
        airflow.add_connection("cluster", {**slurm.connection, "extra": extra})
        yield Stack(airflow, slurm, folder)
