import pytest

from tests.backends.lsf.harness import Site
from tests.labs import wait_until


@pytest.fixture
def lsf(lsf_standin, node_python, tmp_path):
    """The stand-in, left idle afterwards: tests count on which hosts and GPUs a job gets."""

    def unfinished():
        return [job["id"] for job in lsf_standin.jobs() if job["state"] not in ("DONE", "EXIT")]

    yield Site(lsf_standin, node_python, tmp_path)
    with lsf_standin.site(terminate_interval=0.1):
        for job_id in unfinished():
            lsf_standin.terminate(job_id, "TERM_ADMIN")
        wait_until(lambda: not unfinished(), "the hosts to be idle", interval=0.05)
