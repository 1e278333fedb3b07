"""LSF commands per round of polling, on the stand-in. Its speed says nothing of LSF's, so only commands are counted."""

from __future__ import annotations

from torchx.specs import AppDef, AppState, Role

from airflow_torchx.backends.lsf.options import LsfOptions
from airflow_torchx.client.factory import client_for
from airflow_torchx.models.cluster import Cluster
from airflow_torchx.models.handle import app_id_of, new_key
from airflow_torchx.models.job_spec import JobSpec
from benchmarks.table import Row, render
from tests.labs.lsf import LsfLab

JOBS = 1000


def commands_per_round(lab: LsfLab) -> list[list[str]]:
    """Poll 1,000 jobs, of which 200 were killed and half of those have left bjobs. Then again, with a foreign job."""
    root = lab.folder / "sweep"
    cluster = Cluster("lsf", LsfOptions.parse({"job_root": root}), index_root=str(root))
    job = JobSpec(AppDef("sweep", [Role("worker", "", entrypoint="true")]))
    names = [app_id_of(new_key("sweep")) for _ in range(JOBS - 1)]
    rounds = []
    with lab.site(dispatch=False), lab.crowd(names) as ids:
        first = client_for(cluster).start(job, new_key("sweep"))
        manifest = (root / "jobs" / first.app_id / "manifest.json").read_text()
        for name, job_id in zip(names, ids, strict=True):
            (root / "jobs" / name).mkdir()
            (root / "jobs" / name / "manifest.json").write_text(manifest.replace(first.app_id, name))
            (root / "jobs" / name / "receipt").write_text(job_id)
        for job_id in [first.scheduler_id, *ids[:199]]:
            lab.terminate(job_id, "TERM_OWNER")
        for job_id in ids[:100]:
            lab.forget(job_id)
        for foreign in (ids[:0], ids[:1]):
            with lab.counting() as calls:
                statuses = client_for(cluster).statuses([*foreign, first.app_id, *names])
            expected = [AppState.CANCELLED] * (len(foreign) + 200) + [AppState.PENDING] * 800
            if [status.state for status in statuses.values()] != expected:
                raise AssertionError("the poll gave wrong states")
            rounds.append([call[0] for call in calls])
    return rounds


def measure() -> list[Row]:
    with LsfLab.running() as lab:
        count = max(map(len, commands_per_round(lab)))
    return [Row("LSF commands per round, 1,000 jobs (on the stand-in)", str(count), "at most 3", count <= 3)]


if __name__ == "__main__":
    print(render(measure()))
