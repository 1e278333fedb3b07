"""Programs that read Slurm's variables to learn how they were started, with the real libraries."""

import sys
from pathlib import Path

import pytest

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
    said = [[line for line in outcome(job)["log"].splitlines() if line.startswith("rank")] for job in jobs]
    assert said == [["rank 0 of 2", "rank 1 of 2"], ["rank 0 of 1"], ["rank 0 of 1"]]
