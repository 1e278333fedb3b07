"""From S3 to a job and back, through real Airflow, with its asset events and its lineage."""

import json
import sqlite3
from pathlib import Path

import pytest

from tests.labs.s3 import SECRET

TRAIN = """
    import json, os, pathlib, sys

    data, model, table = map(pathlib.Path, sys.argv[1:])
    with open(os.environ["RUNS"], "a") as runs:
        print(os.environ["AIRFLOW_CTX_TASK_ID"], file=runs)
    words = {str(path.relative_to(data)): path.read_text() for path in data.rglob("*") if path.is_file()}
    (model / "shards").mkdir()
    (model / "shards/weights [1].bin").write_bytes(b"0123456789" * 2_000_000)
    (model / "empty").touch()
    table.write_text("a,b")
    final = pathlib.Path(os.environ["TORCHX_CHECKPOINT_DIR"], "final")
    final.mkdir()
    (final / "step").write_text("7")
    env = {name: value for name, value in os.environ.items() if name.startswith(("OPENLINEAGE", "TORCHX_INPUT"))}
    pathlib.Path(os.environ["TORCHX_RESULT_FILE"]).write_text(json.dumps({"words": words, "env": env}))
"""

DAG = """
import os
from datetime import timedelta

from airflow.sdk import DAG, Asset, ObjectStoragePath, task

from airflow_torchx.operators import TorchXOperator

lake, models = os.environ["LAKE"], os.environ["MODELS"]
defaults = {"torchx_conn_id": "cluster", "poll_interval": 0.5, "retries": 1, "retry_delay": timedelta(0)}

with DAG("pipeline", params={"day": "monday"}, default_args=defaults):
    train = TorchXOperator(
        task_id="train",
        entrypoint="python3",
        workspace="trainer",
        args=["train.py", "${inputs.data}", "${outputs.model}", "${outputs.table}"],
        env={"RUNS": os.environ["RUNS"]},
        inputs={"data": ObjectStoragePath(f"s3://aws@{lake}/tokens/" + "{{ params.day }}/")},
        outputs={
            "model": ObjectStoragePath(f"s3://aws@{models}/" + "{{ params.day }}/"),
            "table": f"s3://aws@{models}/tables/scores.csv",
            "final": {"path": "${checkpoint_dir}/final", "to": "saved"},
        },
        outlets=[Asset(f"s3://{models}")],
        deferrable=True,
    )

    @task.torchx(inputs=train.output["outputs"], outputs={"count": "counts/"})
    def evaluate(model, out):
        import os

        with open(f"{out}/count", "w") as file:
            file.write(str(os.path.getsize(f"{model}/shards/weights [1].bin")))
        return [sorted(os.listdir(model)), os.path.basename(os.environ["TORCHX_INPUT_TABLE"])]

    evaluate("${inputs.model}", out="${outputs.count}")
"""

FAILURES = """
    true = {"entrypoint": "true"}
    TorchXOperator(task_id="no_input", **true, inputs={"data": f"s3://aws@{lake}/tokens/mon"})
    TorchXOperator(task_id="no_provider", **true, inputs={"data": "nope://bucket/key"})
    TorchXOperator(task_id="no_bucket", **true, outputs={"model": "s3://aws@absent/model/"}, retries=0)
    TorchXOperator(task_id="no_output", **true, outputs={"model": f"s3://aws@{models}/nothing/"})
    TorchXOperator(task_id="detached", **true, outputs={"model": "out/"}, wait_for_completion=False)

    def mend(context):
        os.unlink(os.environ["BLOCKED"])

    TorchXOperator(
        task_id="cut_off",
        entrypoint="sh",
        args=["-c", 'echo cut_off >>$RUNS; echo 1 >${outputs.first}/a; echo 2 >${outputs.second}/b; touch $BLOCKED'],
        env={name: os.environ[name] for name in ("RUNS", "BLOCKED")},
        outputs={"first": f"s3://aws@{models}/first/", "second": os.environ["BLOCKED"] + "/second/"},
        on_retry_callback=mend,
    )
"""


def run_pipeline(dag_test, s3_lab, folder, source, cluster):
    lake, models = s3_lab.bucket(), s3_lab.bucket()
    for key, text in {"monday/a.txt": "one", "monday/sub/b ü.txt": "two", "monday/none": "", "monday2/c": "x"}.items():
        s3_lab.put(f"{lake}/tokens/{key}", text.encode())
    transport = {"type": "file", "log_file_path": str(folder / "lineage"), "append": True}
    env = {"LAKE": lake, "MODELS": models, "RUNS": str(folder / "runs"), "BLOCKED": str(folder / "blocked")}
    env["AIRFLOW__OPENLINEAGE__TRANSPORT"] = json.dumps(transport)
    env["AIRFLOW__OPENLINEAGE__EXECUTION_TIMEOUT"] = "300"  # By default, a busy machine loses events.
    connections = {"aws": s3_lab.connection, "cluster": cluster}
    return dag_test(source, files={"trainer/train.py": TRAIN}, connections=connections, env=env), lake, models


def check_round_trip(run, s3_lab, models):
    train = run["train"]
    assert (train.state, run["evaluate"].state) == ("success", "success")
    assert train.xcom["result"]["words"] == {"a.txt": "one", "sub/b ü.txt": "two", "none": ""}
    assert train.xcom["outputs"] == {
        "model": f"s3://aws@{models}/monday/",
        "table": f"s3://aws@{models}/tables/scores.csv",
        "final": str(run.folder / "saved"),
    }
    stored = s3_lab.files(f"{models}/monday")
    assert json.loads(stored.pop("_SUCCESS"))["handle"] == train.xcom["handle"]
    assert stored == {"shards/weights [1].bin": b"0123456789" * 2_000_000, "empty": b""}
    assert s3_lab.files(f"{models}/tables") == {"scores.csv": b"a,b"}
    assert (run.folder / "saved/step").read_text() == "7"
    assert run["evaluate"].xcom["return_value"] == [["empty", "shards"], "scores.csv"]
    assert (run.folder / "counts/count").read_text() == "20000000"
    assert SECRET not in run.log


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("pipeline")


@pytest.fixture(scope="module")
def on_local(dag_test_with_providers, s3_lab, folder):
    cluster = {"conn_type": "torchx", "extra": {"scheduler": "local"}}
    return run_pipeline(dag_test_with_providers, s3_lab, folder, DAG + FAILURES, cluster)


def test_data_goes_from_s3_to_the_job_and_back(on_local, s3_lab):
    run, _, models = on_local
    check_round_trip(run, s3_lab, models)


def test_the_same_dag_runs_on_slurm_over_ssh(dag_test_with_providers, s3_lab, slurm_lab, tmp_path):
    source = DAG.replace('os.environ["RUNS"]}', '"/dev/null"}')
    run, _, models = run_pipeline(dag_test_with_providers, s3_lab, tmp_path, source, slurm_lab.ssh_connection)
    check_round_trip(run, s3_lab, models)
    assert not Path(run["train"].xcom["job_dir"]).exists()


@pytest.mark.parametrize(
    ("task", "words"),
    [
        ("no_input", "/tokens/mon' does not exist"),
        ("no_provider", "Airflow cannot open nope://bucket/key"),
        ("no_bucket", 'Could not write to outputs["model"]'),
        ("detached", "outputs need a task that waits"),
    ],
)
def test_bad_input_fails_before_anything_is_queued(on_local, task, words):
    failed = on_local[0][task]
    assert (failed.state, failed.tries, failed.xcom["handle"]) == ("failed", 1, None)
    assert words in failed.error


def test_an_output_that_was_not_written_fails_the_task_by_name(on_local, s3_lab):
    run, _, models = on_local
    task = run["no_output"]
    assert (task.state, task.tries, task.xcom["state"], task.xcom["outputs"]) == ("failed", 1, "SUCCEEDED", {})
    assert "did not write the output 'model'" in task.error
    assert s3_lab.files(f"{models}/nothing") == {}


def test_a_retry_finishes_the_copy_and_does_not_run_the_job_again(on_local, folder):
    task = on_local[0]["cut_off"]
    assert (task.state, task.tries) == ("success", 2)
    assert (folder / "runs").read_text().split().count("cut_off") == 1
    assert "Output 'first': an earlier try has copied it" in task.log
    assert (folder / "blocked/second/b").read_text() == "2\n"


def test_an_asset_event_carries_the_handle_the_outputs_and_the_result(on_local):
    run = on_local[0]
    with sqlite3.connect(run.folder.parent / "airflow.db") as database:
        ((extra,),) = database.execute("select extra from asset_event")
    assert json.loads(extra) == {key: run["train"].xcom[key] for key in ("handle", "outputs", "result")}


def test_openlineage_gets_the_datasets_and_the_job_its_parent_run(on_local, folder):
    run, lake, models = on_local
    events = [json.loads(line) for line in (folder / "lineage").read_text().splitlines()]
    (done,) = [each for each in events if (each["job"]["name"], each["eventType"]) == ("pipeline.train", "COMPLETE")]
    assert [(each["namespace"], each["name"]) for each in done["inputs"]] == [(f"s3://{lake}", "tokens/monday")]
    assert [(each["namespace"], each["name"]) for each in done["outputs"]] == [
        (f"s3://{models}", "monday"),
        (f"s3://{models}", "tables/scores.csv"),
        ("file", str(run.folder / "saved")),
        (f"s3://{models}", "/"),
    ]
    parent = run["train"].xcom["result"]["env"]["OPENLINEAGE_PARENT_ID"]
    assert parent == f"default/pipeline.train/{done['run']['runId']}"
