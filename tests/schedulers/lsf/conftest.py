import pytest

from tests.schedulers.lsf.harness import Site


@pytest.fixture
def lsf(lsf_standin, node_python, tmp_path):
    site = Site(lsf_standin, node_python, tmp_path)
    yield site
    for job in lsf_standin.jobs():
        if job["state"] not in ("DONE", "EXIT"):
            lsf_standin.terminate(job["id"], "TERM_ADMIN")
