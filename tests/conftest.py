"""What every test gets: the labs, a private home, and markers that follow from the fixtures it uses."""

import os
import sys
from contextlib import ExitStack
from pathlib import Path

import pytest
from hypothesis import HealthCheck, settings

from tests.labs import LABS, search_path, state_dir

pytest_plugins = [
    f"tests.labs.{name}"
    for name in ("slurm", "dagtest", "services", "ray", "lsf", "s3", "needs")
    if (LABS / f"{name}.py").exists()
]

MARKERS_OF_FIXTURES = {
    "slurm_lab": ("slurm", "slow"),
    "lsf_standin": ("lsf",),
    "lsf_lab": ("lsf",),
    "ray_lab": ("ray", "slow"),
    "airflow_lab": ("services", "slow"),
    "cached_disk": ("mounts",),
    "small_disk": ("mounts",),
    "s3_lab": ("s3", "slow"),
    "dag_test_with_providers": ("s3", "slow"),
    "dag_test": ("slow",),
}

HEAVY = ("services", "ray")

settings.register_profile(
    "seeded", derandomize=True, database=None, deadline=None, max_examples=60, suppress_health_check=list(HealthCheck)
)
settings.load_profile("seeded")


def isolate(home):
    """Leave the developer's Airflow, TorchX, Slurm and jobs alone."""
    for name in list(os.environ):
        if name.startswith(("AIRFLOW", "TORCHX", "SLURM")):
            del os.environ[name]
    os.environ.setdefault("XDG_CACHE_HOME", str(Path.home() / ".cache"))
    os.environ.update(
        HOME=str(home),
        PATH=search_path(),
        SLURM_CONF=os.devnull,
        AIRFLOW_HOME=str(home / "airflow"),
        AIRFLOW__CORE__LOAD_EXAMPLES="False",
        OMP_NUM_THREADS="1",
    )


# No hook comes early enough: Airflow reads its settings on import, which another conftest may do.
cleanup = ExitStack()
isolate(cleanup.enter_context(state_dir("home")))


def pytest_unconfigure():
    cleanup.close()


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    for item in items:
        for fixture in MARKERS_OF_FIXTURES.keys() & set(item.fixturenames):
            for marker in MARKERS_OF_FIXTURES[fixture]:
                item.add_marker(marker)
        if not item.get_closest_marker("xdist_group"):
            item.add_marker(pytest.mark.xdist_group(group_of(item)))


@pytest.hookimpl(trylast=True)
def pytest_runtest_teardown(item, nextitem):
    """Stop a worker's labs when it leaves a heavy group, as Ray and Airflow keep a core busy even when idle."""
    group, next_group = (each and each.get_closest_marker("xdist_group").args[0] for each in (item, nextitem))
    if os.environ.get("PYTEST_XDIST_WORKER") and group in HEAVY and next_group != group:
        item.session._setupstate.teardown_exact(None)


def group_of(item):
    """Tests of one group run in one xdist worker, so a heavy lab or a module's fixture starts once."""
    heavy = (name for name in HEAVY if item.get_closest_marker(name))
    # The largest groups start first. Those of recovery wait for minutes, and would each be left until the end.
    folder = item.path.parent.name
    return next(heavy, folder if folder == "recovery" else f"{folder}.{item.path.stem}")


@pytest.fixture(scope="session")
def node_python():
    """The Python that runs the supervisor. CI also sets it to the oldest that we support."""
    return os.environ.get("NODE_PYTHON", sys.executable)
