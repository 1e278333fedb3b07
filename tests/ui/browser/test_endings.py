"""What the tab says of each way in which a task can end."""

import json
import re
import shutil

import pytest
from playwright.sync_api import expect

pytestmark = pytest.mark.browser


def test_a_finished_job_shows_its_result_outputs_and_usage(endings, show, sign_in):
    task = endings["finished"]
    task.wait("success")
    tab = show(task)
    expect(tab.locator("#result pre")).to_have_text('{ "score": 1.0 }')
    expect(tab.get_by_label("Outputs")).to_have_text("model" + task.xcom("outputs")["model"])
    expect(tab.locator("#usage dl")).to_have_text(re.compile(r"Queued\d+ sRan\d+ sCPU hours.*Peak memory\d+ MB.*Cost"))
    expect(tab.locator("#timeline li").last).to_have_text(re.compile(r"Succeeded\d{4}-\d\d-\d\d \d\d:\d\d:\d\d"))

    sign_in("no_xcoms")
    expect(show(task).locator("#usage dl")).to_contain_text("Ran")
    expect(tab.locator("#result")).to_be_hidden()


def test_search_finds_text_that_spans_a_colour_code(endings, show):
    endings["finished"].wait("success")
    tab = show(endings["finished"])
    expect(tab.get_by_role("log")).to_contain_text("rate 0.1 is set")
    tab.keyboard.type("/rate 0.1 is\n")
    expect(tab.locator("#found-note")).to_have_text("1 matching line in the whole log")
    expect(tab.locator("#matches mark")).to_have_text("rate 0.1 is")


def test_a_job_whose_folder_is_deleted_shows_a_notice_and_what_xcom_holds(endings, show, slurm_lab):
    task = endings["finished"]
    task.wait("success")
    expect(show(task).locator("#download")).to_have_attribute("href", re.compile("download"))
    slurm_lab.ssh("rm", "-r", task.xcom("job_dir"))  # Slurm and the API server still remember the job.
    tab = show(task)
    expect(tab.locator("#notice")).to_contain_text("The job's folder is gone")
    expect(tab.get_by_role("log")).to_have_text("rate 0.1 is set", use_inner_text=True)
    expect(tab.locator("#result pre")).to_contain_text("score")
    assert tab.locator("#download").get_attribute("href") is None


def test_a_failure_shows_its_hint_also_when_only_xcom_is_left(endings, show):
    task = endings["broken"]
    task.wait("failed")
    expect(show(task).locator("#hint")).to_have_text(f"What to do: {task.xcom('error')['hint']}")
    shutil.rmtree(task.xcom("job_dir"))
    tab = show(task)
    expect(tab.locator("#notice")).to_contain_text("XCom")
    expect(tab.locator("#failure h2")).to_have_text(re.compile("worker/0 on .*CUDA out of memory"))
    expect(tab.locator("#hint")).to_be_visible()
    expect(tab.locator("#replicas")).to_contain_text("exit 1")
    expect(tab.get_by_role("log")).to_contain_text("rate 99.0 is set")


@pytest.mark.parametrize(
    ("task_id", "text"),
    [
        ("plain", "This task has no TorchX job Its operator is @task."),
        ("blocked", "This task did not run A task that it depends on has failed."),
    ],
)
def test_a_task_without_a_job_says_why(endings, show, task_id, text):
    endings[task_id].wait()
    expect(show(endings[task_id]).locator("#empty")).to_contain_text(text)


def test_a_job_that_met_the_tasks_timeout_is_not_called_cancelled(endings, show):
    endings["slow"].wait("failed")
    tab = show(endings["slow"])
    expect(tab.locator("#summary .badge")).to_have_text("Timed out")
    expect(tab.locator("#failure h2")).to_have_text("The task reached its timeout, so it stopped the job")
    expect(tab.locator("#timeline li").last).to_contain_text("Timed out")


def test_a_sensor_on_a_bad_handle_has_submitted_nothing(endings, show):
    endings["mistyped"].wait("failed")
    tab = show(endings["mistyped"])
    expect(tab.locator("#notice")).to_contain_text("The cluster knows no job with the handle")
    expect(tab.locator("#timeline li").first).to_have_text("Watching slurm://airflow/no-such-job")


def test_scalars_from_tensorboard_files_are_plotted(endings, show):
    endings["events"].wait("success")
    tab = show(endings["events"])
    expect(tab.locator("#plots figcaption")).to_have_text(["train/losslast 0.0625"])
    expect(tab.locator("#plots .plot")).to_have_attribute("aria-label", re.compile("5 points"))


def test_a_task_from_release_0_1_0_opens_with_its_usage_blank(endings, server, show, airflow_lab):
    task, where = endings["broken"], "run_id = %s AND task_id = 'broken' AND key = %s"
    task.wait("failed")
    shutil.rmtree(task.xcom("job_dir"), ignore_errors=True)
    ((text,),) = airflow_lab.sql(f"SELECT value FROM task_state_store WHERE {where}", endings.run_id, "torchx")
    state = json.loads(text)
    old = {key: state[key] for key in ("version", "turn", "started", "lineage", "job", "inherited")}
    old["attempts"] = [
        {key: each[key] for key in ("handle", "scheduler_id", "state", "kind", "message", "host")}
        for each in state["attempts"]
    ]
    airflow_lab.sql(f"UPDATE task_state_store SET value = %s WHERE {where}", json.dumps(old), endings.run_id, "torchx")
    airflow_lab.sql(f"DELETE FROM xcom WHERE {where}", endings.run_id, "usage")

    tab = show(task)
    expect(tab.locator("#summary .badge")).to_have_text("Failed")
    expect(tab.locator("#usage")).to_have_text("Usage not measured")
    tab.goto(f"{server.url}/torchx/report")
    cells = tab.get_by_role("row").filter(has_text="broken").get_by_role("cell")
    expect(cells).to_have_text(["endings", "broken", "1", "", "", "", "", "", "", "1", re.compile("^1 ")])


def test_a_cleared_task_has_not_started_and_its_old_job_is_labelled(endings, show, airflow_lab):
    endings.wait()
    airflow_lab.api("PATCH", "/dags/endings", {"is_paused": True})
    endings["events"].clear()
    tab = show(endings["events"])
    expect(tab.locator("#summary .badge")).to_have_text("Not started")
    expect(tab.locator("#summary")).to_contain_text(re.compile(r"job .*\(succeeded\), from before the clear"))
    expect(tab.locator("#timeline li").last).to_have_text("The task was cleared")
