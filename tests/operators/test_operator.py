"""The operator through real Airflow, on the local scheduler. Each DAG runs once, for many assertions."""

import json

import pytest

KEYS = {
    "handle",
    "state",
    "logs",
    "result",
    "error",
    "items",
    "replicas",
    "scheduler_id",
    "job_dir",
    "checkpoint_dir",
    "attempts",
    "outputs",
    "usage",
}

JOB = """
    import json, os, sys

    print("hello from", os.environ["TORCHX_REPLICA_ID"])
    with open(os.environ["TORCHX_RESULT_FILE"], "w") as file:
        json.dump({"args": sys.argv[1:], "env": dict(os.environ)}, file)
"""

PRELUDE = """
import os
from datetime import timedelta

from airflow.sdk import DAG, literal, task
from torchx.specs import AppDef, Role

from airflow_torchx import Recovery
from airflow_torchx.operators import TorchXOperator as Job
"""

GOOD = r"""
def app_of(*args, **env):
    return AppDef("app", [Role("main", "", entrypoint="python3", args=["job.py", *args], env=env)])

with DAG("good", params={"word": "rendered", "n": 2}, default_args={"entrypoint": "python3", "cpu": 1}):
    @task(multiple_outputs=True)
    def source():
        return {"text": "{{ not a template }}", "secret": "from-upstream"}

    up = source()
    Job(task_id="blocking", args=["job.py"], num_replicas="{{ params.n }}", resources={"cpus": 2})
    Job(task_id="deferred", args=["-c", "import time; print('early', flush=True); time.sleep(4); print('late')"],
        deferrable=True)
    Job(
        task_id="text",
        args=["job.py", "a\r\nb\n", "{{ params.word }}\r\n${#A[@]}\n", literal("{{ kept }}"), "$$ $(id)", up["text"]],
        env={"PLAIN": "visible-{{ params.word }}", "HF_TOKEN": "masked-by-name", "TOKENIZER": "llama-3"},
        secret_env={"KEY": up["secret"]},
    )
    Job(task_id="app", app=app_of("{{ params.word }}", up["text"], INSIDE="app-value"))
    Job(task_id="function", app=lambda context: app_of(context["ti"].task_id))
    Job.partial(task_id="mapped", app=app_of(up["text"])).expand(env=[{"N": "{{ params.n }}"}, {"N": "other"}])
    Job(task_id="dry", args=["job.py"], secret_env={"KEY": "never-shown"}, dryrun="{{ params.n == 2 }}")
    Job(task_id="detached", args=["job.py"], wait_for_completion=False)
"""

BAD = r"""
FAIL_ON_1 = "import os, time\nif os.environ['TORCHX_REPLICA_ID'] == '1': raise ValueError('bad batch')\ntime.sleep(300)"
FAIL_ONCE = 'cd "$TORCHX_CHECKPOINT_DIR"; test -e mark || { touch mark; exit 3; }'
STALL_ONCE = 'cd "$TORCHX_CHECKPOINT_DIR"; test -e mark || { touch mark; exec sleep 300; }'
SECOND = {"retries": 1, "retry_delay": timedelta(0)}

with DAG("bad", default_args={"poll_interval": 1}):
    Job(task_id="bug", entrypoint="python3", args=["-c", FAIL_ON_1], num_replicas=2,
        recovery=Recovery(), deferrable=True)
    Job(task_id="retried", entrypoint="sh", args=["-c", FAIL_ONCE], **SECOND)
    Job(task_id="refused", entrypoint="true", cpu="many", **SECOND)
    Job(task_id="bad_template", entrypoint="echo", args=["{{ unclosed"], **SECOND)
    Job(task_id="unwatched", entrypoint="true", recovery=Recovery(), wait_for_completion=False)
    Job(task_id="healed", entrypoint="sh", args=["-c", STALL_ONCE], recovery=Recovery(stalled=1, stall_timeout=4),
        deferrable=True)
    Job(task_id="spent", entrypoint="sleep", args=[300], recovery=Recovery(stalled=1, stall_timeout=1))
"""


@pytest.fixture(scope="module")
def good(dag_test):
    return dag_test(PRELUDE + GOOD, files={"job.py": JOB})


@pytest.fixture(scope="module")
def bad(dag_test):
    return dag_test(PRELUDE + BAD)


@pytest.mark.parametrize("task_id", ["blocking", "deferred", "detached"])
def test_every_key_is_returned_and_is_an_xcom_of_its_own(good, task_id):
    xcom = good[task_id].xcom
    assert good[task_id].state == "success"
    assert set(xcom["return_value"]) == KEYS
    assert {key: xcom[key] for key in KEYS} == xcom["return_value"]
    assert xcom["handle"].startswith(f"local://airflow/{task_id}-")
    assert [attempt["handle"] for attempt in xcom["attempts"]] == [xcom["handle"]]


def test_each_replicas_output_is_in_the_task_log_and_in_xcom(good):
    task = good["blocking"]
    assert task.xcom["logs"] == {"worker/0": "hello from 0", "worker/1": "hello from 1"}
    assert "[worker/1] hello from 1" in task.log
    assert f"Submitted local job {task.xcom['scheduler_id']} as {task.xcom['handle']}" in task.log


def test_a_deferred_task_shows_each_line_once(good):
    log = good["deferred"].log
    assert (log.count("[worker/0] early"), log.count("[worker/0] late")) == (1, 1)


def test_the_job_sees_airflows_context(good):
    env = good["blocking"].xcom["result"]["env"]
    assert (env["AIRFLOW_CTX_DAG_ID"], env["AIRFLOW_CTX_TASK_ID"]) == ("good", "blocking")


def test_airflows_own_resources_get_a_warning(good):
    assert "use cpu, gpu and memMB" in good["blocking"].log


def test_text_stays_text(good):
    expected = ["a\r\nb\n", "rendered\r\n${#A[@]}\n", "{{ kept }}", "$$ $(id)", "{{ not a template }}"]
    assert good["text"].xcom["result"]["args"] == expected


def test_secrets_are_redacted_and_other_values_are_not(good):
    env = good["text"].xcom["result"]["env"]
    assert (env["PLAIN"], env["TOKENIZER"]) == ("visible-rendered", "llama-3")
    assert (env["HF_TOKEN"], env["KEY"]) == ("***", "***")


def test_rendered_fields_name_the_variables_and_hide_their_values(good):
    assert good["text"].rendered["env"] == {"PLAIN": "***", "HF_TOKEN": "***", "TOKENIZER": "***"}
    assert good["app"].rendered["app"]["roles"][0]["env"] == {"INSIDE": "***"}
    assert "from-upstream" not in json.dumps(good["text"].rendered)


def test_templates_and_xcoms_work_inside_an_app(good):
    result = good["app"].xcom["result"]
    assert (result["args"], result["env"]["INSIDE"]) == (["rendered", "{{ not a template }}"], "app-value")


def test_an_app_may_be_a_function_of_the_context(good):
    assert good["function"].xcom["result"]["args"] == ["function"]


def test_each_mapped_task_has_a_job_of_its_own(good):
    results = [task.xcom["result"] for task in good.mapped("mapped")]
    assert [result["env"]["N"] for result in results] == ["2", "other"]
    assert [result["args"] for result in results] == [["{{ not a template }}"]] * 2
    assert len({task.xcom["checkpoint_dir"] for task in good.mapped("mapped")}) == 2


def test_a_dry_run_returns_the_request_and_submits_nothing(good):
    value = good["dry"].xcom["return_value"]
    assert set(value) == KEYS | {"request"}
    assert (value["handle"], value["state"]) == (None, "UNSUBMITTED")
    assert "job.py" in value["request"]
    assert "never-shown" not in value["request"] + good["dry"].log


def test_a_failure_names_its_cause_first_and_is_never_resubmitted(bad):
    task = bad["bug"]
    host = task.xcom["error"]["host"]
    assert task.error.splitlines()[0] == f"worker/1 on {host}: ValueError: bad batch"
    assert "Traceback" in task.error
    assert task.error_types[0] == "ApplicationFailed"
    assert [attempt["kind"] for attempt in task.xcom["attempts"]] == ["application"]


@pytest.mark.parametrize("task_id", ["bug", "refused", "spent"])
def test_every_key_is_pushed_on_failure(bad, task_id):
    assert bad[task_id].state == "failed"
    assert set(bad[task_id].xcom) >= KEYS == set(bad[task_id].xcom["return_value"])


def test_a_retry_submits_a_new_job_with_the_same_checkpoint_folder(bad):
    task = bad["retried"]
    assert (task.state, task.tries) == ("success", 2)
    assert [attempt["state"] for attempt in task.xcom["attempts"]] == ["FAILED", "SUCCEEDED"]


@pytest.mark.parametrize(
    ("task_id", "words"),
    [("refused", "cpu='many'"), ("bad_template", "literal()"), ("unwatched", "wait_for_completion=False")],
)
def test_a_refusal_says_what_to_do_and_is_not_retried(bad, task_id, words):
    task = bad[task_id]
    assert (task.state, task.tries) == ("failed", 1)
    assert words in task.error
    assert {"InvalidJob", "TorchXError", "AirflowFailException"} <= set(task.error_types)
    assert "Submitted" not in task.log


def test_recovery_resubmits_within_the_try_while_deferred(bad):
    task = bad["healed"]
    assert (task.state, task.tries) == ("success", 1)
    assert [attempt["kind"] for attempt in task.xcom["attempts"]] == ["stalled", None]
    assert task.xcom["handle"] == task.xcom["attempts"][1]["handle"]
    assert "Resubmitting (stalled, 1 of 1)" in task.log


def test_a_spent_budget_fails_with_the_last_cause_and_the_attempts(bad):
    task = bad["spent"]
    assert task.error_types[0] == "Stalled"
    assert len(task.xcom["attempts"]) == 2
    assert all(attempt["handle"] in task.error for attempt in task.xcom["attempts"])
