"""Array scripts on real Slurm and on the LSF stand-in."""

import json
import re
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path

import pytest
from torchx.specs import AppState

from airflow_torchx.client.factory import client_for
from airflow_torchx.client.garbage import collector_for
from airflow_torchx.client.job import Job
from airflow_torchx.client.watcher import Watch, follow
from airflow_torchx.exceptions import InvalidJob
from airflow_torchx.models.handle import app_id_of, new_key
from airflow_torchx.spec.build import build_spec
from airflow_torchx.spec.params import JobParams
from tests import bare
from tests.labs import wait_until

pytestmark = pytest.mark.slow

HOLD = "until [ -e released ]; do sleep 0.2; done"


@dataclass
class Site:
    scheduler: str
    lab: object
    folder: Path
    python: str

    def client(self):
        """Its root is the connection's own, so `gc` sees none of the other tests' jobs."""
        return client_for(
            replace(bare.cluster(self.scheduler, python=self.python), index_root=str(self.folder / "root"))
        )

    def spec(self, indices, body, *, throttle="", **params):
        """The script has its index in ``$I``, and the array's last one in ``$LAST``."""
        header = {
            "slurm": f"#SBATCH -a {indices}{throttle} --mem=50M -o %A_%a.out\n"
            "I=$SLURM_ARRAY_TASK_ID LAST=$SLURM_ARRAY_TASK_MAX",
            "lsf": f'#BSUB -J "sweep[{indices}]{throttle}" -o %J_%I.out\nI=$LSB_JOBINDEX LAST=$LSB_JOBINDEX_END',
        }[self.scheduler]
        given = JobParams(script=f"#!/bin/bash\n{header}\n{body}\n", workdir=str(self.folder), **params)
        return build_spec(given, self.client().cluster, folder=self.folder, default_name="array")

    def submit(self, spec, key=None):
        client = self.client()
        return Job(client, client.handle(client.start(spec, key or new_key("array")).app_id))

    def ran(self):
        path = self.folder / "ran"
        return sorted(map(int, path.read_text().split())) if path.exists() else []

    def calls(self):
        return self.lab.recording() if self.scheduler == "slurm" else self.lab.counting()

    def queued(self, key):
        """The scheduler's ids for the elements of a key that have not ended."""
        if self.scheduler == "slurm":
            return self.lab.queue("--array", f"--name={app_id_of(key)}")
        return [job["id"] for job in self.lab.jobs(app_id_of(key)) if job["state"] not in ("DONE", "EXIT")]

    @contextmanager
    def forgetting(self, key):
        """Have the scheduler list the key's array no longer, so that only its history has it."""
        if self.scheduler == "slurm":
            with self.lab.wrapped("squeue", "exit 0"):
                yield
        else:
            for job in self.lab.jobs(app_id_of(key)):
                self.lab.forget(job["id"])
            yield


@pytest.fixture(params=[pytest.param("slurm", marks=pytest.mark.slurm), pytest.param("lsf", marks=pytest.mark.lsf)])
def site(request, tmp_path, node_python):
    lab = request.getfixturevalue({"slurm": "slurm", "lsf": "lsf_standin"}[request.param])
    yield Site(request.param, lab, tmp_path, node_python)
    (tmp_path / "released").touch()


def test_elements_report_as_items_and_the_next_job_runs_only_those_that_did_not_succeed(site):
    body = """echo $I >>ran; echo "I am $I"
        [ $I != 3 ] || [ -e mended ] || { echo "ValueError: no shard" >&2; exit 7; }
        echo "[$I, $LAST]" >$TORCHX_RESULT_FILE"""
    spec = replace(site.spec("1-5:2", body, secret_env={"KEY": "hunter2000"}), lineage=new_key("task"))
    first = site.submit(spec, key := new_key("array"))
    updates = list(follow(site.client(), Watch(app_id_of(key), interval=1), 180))
    status, lines = updates[-1].status, [line for update in updates for line in update.lines]

    assert (status.state, status.result) == (AppState.FAILED, [[1, 5], None, [5, 5]])
    assert re.match("item 3: .*ValueError: no shard", status.error["message"])
    assert [(each["index"], each["state"], each["exit_code"]) for each in status.items] == [(3, "FAILED", 7)]
    assert (status.progress["done"], status.progress["failed"], status.error["replica"]) == (2, 1, 3)
    assert sorted(line for line in lines if "I am" in line) == [f"[worker/{i}] I am {i}" for i in (1, 3, 5)]
    assert (site.folder / f"{status.scheduler_id}_5.out").read_text() == "I am 5\n"
    assert len(status.runs) == 3
    assert status.usage["run_seconds"] == pytest.approx(sum(run["seconds"] for run in status.runs))
    assert not [path for path in Path(status.job_dir).rglob("*") if path.is_file() and b"hunter2" in path.read_bytes()]

    (site.folder / "mended").touch()
    second = site.submit(spec)
    status = second.wait(180)
    assert (status.state, status.result, status.items) == (AppState.SUCCEEDED, [[1, 5], [3, 5], [5, 5]], [])
    assert re.search(r"--array=3\n|\[3\]", site.client().request(second.items()[1].app_id))
    assert [(item.index, item.result) for item in second.items()] == [(1, [1, 5]), (3, [3, 5]), (5, [5, 5])]
    assert list(second.logs(item=5)) == list(first.logs(item=5)) == ["I am 5"]

    assert site.submit(spec).wait(180).result == status.result
    assert site.ran() == [1, 3, 3, 5]

    with site.forgetting(key):
        garbage = collector_for(site.client()).find(0, checkpoints=False, needed=lambda _: ())
    kinds = [each.kind for each in garbage]
    assert (kinds.count("job"), "item journal" in kinds) == (3, True)


def test_a_large_array_is_adopted_polled_cheaply_and_cancelled_whole(site):
    spec = site.spec("1-1000", f"echo $I >>ran; {HOLD}", throttle="%2")
    job = site.submit(spec, key := new_key("array"))
    wait_until(lambda: site.ran() == [1, 2], "two elements to start")
    assert site.client().start(spec, key).adopted
    assert not site.client().bar_start(app_id_of(key))
    with site.calls() as calls:
        status = job.status()
    assert len(calls) <= 2
    assert (status.state, status.progress["running"], status.progress["waiting"]) == (AppState.RUNNING, 2, 998)

    job.cancel()
    assert not site.queued(key)
    assert site.ran() == [1, 2]
    with site.calls() as calls:
        status = job.status()
    assert len(calls) <= 3
    assert status.state == AppState.CANCELLED
    assert [each["state"] for each in status.items] == ["CANCELLED"] * 2 + ["PENDING"] * 998


def test_an_array_that_was_barred_from_starting_runs_nothing(site):
    client, key = site.client(), new_key("array")
    assert client.bar_start(app_id_of(key))
    client.scheduler.submit(site.spec("1-2", "echo $I >>ran"), key)
    status = Job(client, client.handle(app_id_of(key))).wait(180)
    assert (status.ended, status.started, site.ran()) == (True, False, [])


def test_a_second_array_of_one_key_runs_nothing_and_large_results_stay_on_the_cluster(site):
    body = """echo $I >>ran; [ $I != 3 ] || exit 1; printf '"%0600000d"' $I >$TORCHX_RESULT_FILE"""
    spec, key = site.spec("1-3", body, allow_failures=1), new_key("array")
    job = site.submit(spec, key)
    wait_until(site.ran, "an element to start")
    if site.scheduler == "lsf":
        site.client().scheduler.submit(spec, key)
    else:
        script = site.client().request(app_id_of(key)).partition("\n\n")[0]
        (site.folder / "again.sh").write_text(script)
        site.lab.run("sbatch", site.folder / "again.sh")
    wait_until(lambda: not site.queued(key), "both arrays to end")
    status = job.wait(180)
    assert (status.state, status.result, site.ran()) == (AppState.SUCCEEDED, None, [1, 2, 3])
    assert [each["index"] for each in status.items] == [3]
    results = Path(status.job_dir, "items/results.json")
    assert str(results) in status.events[-1]["text"]
    assert [each and each[-1] for each in json.loads(results.read_text())] == ["1", "2", None]


def test_a_requeued_element_runs_again_and_one_that_a_person_cancels_stops_no_other(site):
    job = site.submit(site.spec("1-3", f"echo $I >>ran; {HOLD}"), key := new_key("array"))
    wait_until(lambda: site.ran() == [1, 2, 3], "all elements to start")
    array = job.status().scheduler_id
    if site.scheduler == "slurm":
        site.lab.run("scancel", f"{array}_1")
        site.lab.run("scontrol", "requeue", f"{array}_3")
        site.lab.restart_soon(f"{array}_3")
    else:
        site.lab.terminate(f"{array}[1]", "TERM_OWNER")
        site.lab.terminate(f"{array}[3]", "TERM_REQUEUE_ADMIN")
    wait_until(lambda: site.ran() == [1, 2, 3, 3] and len(site.queued(key)) == 2, "the element to run again")
    (site.folder / "released").touch()
    assert job.wait(180).state == AppState.CANCELLED
    with site.forgetting(key):
        assert job.wait(180).error["message"].startswith("item 1: ")
        assert [item.state for item in job.items()] == ["CANCELLED", "SUCCEEDED", "SUCCEEDED"]


def test_an_array_over_the_sites_largest_index_is_refused_at_once(site):
    with pytest.raises(InvalidJob, match=r"MaxArraySize|index too large"):
        site.submit(site.spec("1-5000", "true"))


def test_an_element_has_the_variables_and_files_that_plain_sbatch_gives(slurm, tmp_path):
    script = tmp_path / "array.sh"
    script.write_text(
        "#!/bin/sh\n#SBATCH --array=2-9:4,11%2 --mem=50M --output=%x.%3a.out\n"
        "env | grep ^SLURM_ARRAY_TASK | sort\n"
        '[ "$(squeue -h -j $SLURM_ARRAY_JOB_ID -o %F | sort -u)" = $SLURM_ARRAY_JOB_ID ] && echo "is the array"\n'
    )
    plain, ours = tmp_path / "plain", tmp_path / "ours"
    plain.mkdir()
    ours.mkdir()
    client = bare.client("slurm", job_root=str(tmp_path / "root"))
    params = JobParams(script="array.sh", workdir=str(ours))
    submission = client.start(build_spec(params, client.cluster, folder=tmp_path, default_name="a"), new_key("a"))
    number = slurm.run("sbatch", "--parsable", f"--chdir={plain}", script)
    assert Job(client, client.handle(submission.app_id)).wait(180).state == AppState.SUCCEEDED
    wait_until(lambda: number not in slurm.queue(fields="%F"), "the plain array to end")
    expected = {path.name: path.read_text() for path in plain.iterdir()}
    assert sorted(expected) == ["array.sh.002.out", "array.sh.006.out", "array.sh.011.out"]
    assert {path.name: path.read_text() for path in ours.iterdir()} == expected
