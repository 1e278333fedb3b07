"""Airflow's four services on PostgreSQL, and real Slurm. A module's tests that take `scene` all run at once."""

from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from tests.labs import state_dir
from tests.labs.services import start_airflow
from tests.lifecycle.scene import FORGETFUL, SBATCH, Scene

HERE = Path(__file__).parent
AT_ONCE = 12
SETTINGS = {
    "AIRFLOW__CORE__PARALLELISM": str(AT_ONCE + 2),
    "AIRFLOW__CORE__PLUGINS_FOLDER": str(HERE / "plugins"),
    # A triggerer has no heartbeat while it serves its first request, for 20 s or more. Another would take its triggers.
    "AIRFLOW__TRIGGERER__TRIGGERER_HEALTH_CHECK_THRESHOLD": "300",
    "AIRFLOW__TRIGGERER__RUNNER_HEALTH_CHECK_THRESHOLD": "300",
}


@pytest.fixture(scope="package")
def new_scene(slurm_lab):
    with state_dir("life") as root, start_airflow(SETTINGS) as airflow:
        (root / "faults").mkdir()
        (root / "hidden").write_text("no job has this name\n")
        forgetful = FORGETFUL.replace("HIDDEN", str(root / "hidden"))
        airflow.add_commands(slurm_lab.bin)
        airflow.add_connection("slurm", slurm_lab.connection)
        airflow.add_connection("ssh", slurm_lab.ssh_connection)
        airflow.add_connection("local", {"conn_type": "torchx", "extra": {"scheduler": "local"}})
        airflow.add_dags("lifecycle", HERE / "dags.py")
        with (
            slurm_lab.wrapped("sbatch", SBATCH.replace("FAULTS", str(root / "faults"))),
            slurm_lab.wrapped("squeue", forgetful),
            slurm_lab.wrapped("sacct", forgetful),
        ):
            yield lambda: Scene(airflow, slurm_lab, root)
        slurm_lab.cancel_all()


@pytest.fixture(scope="module")
def scene(request, new_scene):
    """Start each chosen test of the module in a thread, with a scene of its own. The hook below collects them."""
    items = [item for item in request.session.items if item.module is request.module and "scene" in item.fixturenames]
    with ThreadPoolExecutor(AT_ONCE) as pool:
        yield {
            item: pool.submit(item.function, new_scene(), **(item.callspec.params if hasattr(item, "callspec") else {}))
            for item in items
        }


def pytest_pyfunc_call(pyfuncitem):
    if "scene" not in pyfuncitem.fixturenames:
        return None
    pyfuncitem.funcargs["scene"][pyfuncitem].result()
    return True
