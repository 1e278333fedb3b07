"""The fine-tuning example, unchanged: a public model, real uv, a real S3 server, and two clusters."""

import os
import sys
from pathlib import Path

import pytest

from tests.labs import ROOT, wait_until
from tests.labs.s3 import PROVIDERS_ENV
from tests.labs.services import Run, start_airflow
from tests.labs.slurm import start_slurm

pytestmark = [
    pytest.mark.s3,
    pytest.mark.torch,
    pytest.mark.services,
    pytest.mark.slow,
    pytest.mark.timeout(1800),
    pytest.mark.xdist_group("tuning"),
]

STEPS = 15
# What a login needs in order to reach this machine's package index.
INDEX_SETTINGS = ("SSL_CERT_FILE", "PIP_INDEX_URL", "UV_DEFAULT_INDEX")


@pytest.fixture(scope="module")
def site(tmp_path_factory):
    """The connection's extra for a site that has its own PyTorch, and the base model on its disk."""
    from huggingface_hub import snapshot_download

    folder = tmp_path_factory.mktemp("site")
    files = ["config.json", "generation_config.json", "merges.txt", "model.safetensors", "tokenizer*", "vocab.json"]
    models = Path(snapshot_download("distilbert/distilgpt2", allow_patterns=files)).parents[2]
    (folder / "excludes.txt").write_text("torch\n")
    env = {name: os.environ[name] for name in INDEX_SETTINGS if name in os.environ}
    env |= {"HF_HUB_CACHE": str(models), "HF_HUB_OFFLINE": "1", "OMP_NUM_THREADS": "1"}
    env |= {"UV_EXCLUDE": str(folder / "excludes.txt"), "UV_CACHE_DIR": f"{os.environ['XDG_CACHE_HOME']}/uv"}
    return {"cfg": {"python": sys.executable}, "env": env}


@pytest.fixture(scope="module")
def airflow(s3_lab):
    settings = {"DAGS_DIR": str(ROOT / "dags_examples")}
    with start_airflow({**PROVIDERS_ENV, **settings}) as lab:
        lab.add_connection("aws_default", s3_lab.connection)
        yield lab


def start(airflow, s3_lab, connection):
    bucket = s3_lab.bucket()
    s3_lab.put(f"{bucket}/corpus/moons.txt", b"Io, Europa, Ganymede and Callisto go round Jupiter. " * 40)
    airflow.add_connection("torchx_default", connection)
    return airflow.trigger("torchx_fine_tune", conf={"bucket": bucket, "steps": STEPS})["train"]


def check_the_model_was_released(airflow, train):
    assert train.wait(timeout=1200) == "success", train.log()[-8000:]
    assert train.xcom("result")["loss"] < train.xcom("result")["first_loss"] / 2

    def release():
        runs = airflow.api("GET", "/dags/torchx_release/dagRuns")["dag_runs"]
        tasks = [Run(airflow, "torchx_release", run["dag_run_id"])["release"] for run in runs]
        return next((task for task in tasks if task.wait() and train.xcom("outputs")["model"] in task.log()), None)

    assert {"_SUCCESS", "config.json", "model.safetensors"} <= set(
        wait_until(release, "the second DAG", interval=1).xcom()
    )


def steps_in_the_tab(airflow, train):
    query = {"dag_id": train.run.dag_id, "run_id": train.run.run_id, "task_id": train.task_id}
    reply = airflow.http.get(f"{airflow.url}/torchx/api/metrics", params={**query, "replica": "worker/0"})
    plots = reply.raise_for_status().json()["replicas"]
    return plots["worker/0"]["curves"]["train/loss"]["x"] if plots else []


def test_it_trains_on_this_machine(airflow, s3_lab, site):
    train = start(airflow, s3_lab, {"conn_type": "torchx", "extra": {"scheduler": "local", **site}})
    check_the_model_was_released(airflow, train)
    assert wait_until(lambda: steps_in_the_tab(airflow, train), "the loss") == list(range(1, STEPS + 1))


@pytest.mark.slurm
@pytest.mark.ssh
def test_over_ssh_it_is_preempted_and_resumes_from_the_trainers_checkpoint(airflow, s3_lab, site):
    with start_slurm(nodes=2, accounting=False, ssh=True) as lab:
        cfg = {**site["cfg"], "partition": "scavenge", "exclusive": True}
        extra = {**lab.ssh_connection["extra"], **site, "cfg": cfg}
        train = start(airflow, s3_lab, {**lab.ssh_connection, "extra": extra})
        tasks = lab.state / "disk/.airflow-torchx/tasks"
        wait_until(
            lambda: any(tasks.glob("*/checkpoints/*/trainer_state.json")) or train.state == "failed", timeout=1200
        )
        lab.run("sbatch", "-purgent", "-N2", "--exclusive", "-o/dev/null", "--wrap=true")
        check_the_model_was_released(airflow, train)

        assert [attempt["kind"] for attempt in train.xcom("attempts")] == ["preempted", None]
        assert [replica["host"] for replica in train.xcom("replicas")] == ["n1", "n2"]
        assert "[worker/0] Resuming from checkpoint-" in train.log()
        steps = wait_until(lambda: steps_in_the_tab(airflow, train), "the loss")
        assert (steps[0] > 1, steps[-1]) == (True, STEPS)
