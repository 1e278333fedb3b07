"""Programs that read Slurm's variables to learn how they were started, with the real libraries."""

import sys
from functools import partial
from pathlib import Path

import pytest
from torchx.specs import AppDef, Resource, Role

from airflow_torchx.models.recovery import Recovery
from tests.launchers.harness import outcome, run, submit

pytestmark = [pytest.mark.slurm, pytest.mark.slow]

PROGRAMS = Path(__file__).with_name("programs")
PMI2 = {"srun_args": "--mpi=pmi2"}
#: The lab has no other network.
LOOPBACK = {"OMPI_MCA_oob_tcp_if_include": "lo", "OMPI_MCA_btl": "self"}


def python(program, *args):
    return {"entrypoint": sys.executable, "args": [str(PROGRAMS / program), *args]}


@pytest.mark.torch
def test_lightning_starts_a_process_for_each_device_of_a_lone_replica(lab):
    """With ``--mpi``, as where that is the site's default, and ``exclusive``, which sets the tasks per node."""
    log = run(lab.connection, {**PMI2, "exclusive": True}, gpu=2, **python("two_devices.py"))["log"]
    assert all(f"rank {rank} of 2" in log for rank in (0, 1))


@pytest.mark.mpi
@pytest.mark.each_slurm
def test_mpi_programs_find_their_world(lab):
    jobs = [
        submit(lab.connection, {**PMI2, "setup": "true"}, num_replicas=2, **python("mpi_rank.py", "mpich")),
        submit(lab.connection, PMI2, **python("mpi_rank.py", "mpich")),
        submit(lab.connection, env=LOOPBACK, **python("mpi_rank.py", "openmpi")),
    ]
    printed = [[line for line in outcome(job)["log"].splitlines() if line.startswith("rank")] for job in jobs]
    assert printed == [["rank 0 of 2", "rank 1 of 2"], ["rank 0 of 1"], ["rank 0 of 1"]]


def test_the_tasks_of_a_step_see_their_world_and_lightning_stays_on_slurm_where_it_must_save(lab):
    show = ["-c", 'echo "$SLURM_PROCID of $SLURM_NTASKS, step ${SLURM_STEP_ID-none}, ${SLURM_JOB_NAME%-tx*}"']
    roles = [
        Role(name, "", entrypoint="sh", args=show, num_replicas=count, resource=Resource(1, 0, 100))
        for name, count in (("master", 1), ("worker", 2))
    ]
    lone = partial(submit, lab.connection, entrypoint="sh", args=show)
    jobs = [
        lone(gpu=1),
        lone({"time": 30}, recovery=Recovery(time_limit=1)),
        lone(gpu=2),
        submit(lab.connection, app=AppDef("test", roles)),
    ]
    assert [outcome(job)["log"] for job in jobs] == [
        *(f"0 of 1, step none, {name}" for name in ("test", "test", "interactive")),
        "\n".join(f"{rank} of 3, step 0, test" for rank in range(3)),
    ]
