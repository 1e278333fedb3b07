import pytest

from tests.labs.slurm import start_slurm


@pytest.fixture(scope="module")
def lab():
    with start_slurm(nodes=2, accounting=False, ssh=True) as lab, lab.activated():
        yield lab
