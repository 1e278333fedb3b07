"""Resubmits that would not help, with real local jobs."""

from dataclasses import replace

import pytest
from torchx.specs import Resource

from airflow_torchx import Recovery
from airflow_torchx.client.factory import client_for
from airflow_torchx.exceptions import OutOfMemory, TimeLimitReached
from airflow_torchx.task.runner import TaskRunner
from tests.task.test_runner import WholeTask

SAVE = 'echo x >>"$TORCHX_CHECKPOINT_DIR/state"'


def run(folder, command, recovery, error, *, megabytes=10, **cfg):
    """Run a task that fails. Return the error's first line, and how many jobs ran."""
    task = WholeTask(folder)
    cluster = task.cluster.cluster
    task.cluster = client_for(replace(cluster, options=cluster.options.updated(cfg)))
    task.try_info, task.settings = task.try_info.updated(try_number=1), task.settings._replace(recovery=recovery)
    job = task.spec(command.replace("RUNS", f"$(wc -l <{task.marks})"), recovery)
    job.app.roles[0].resource = Resource(cpu=1, gpu=0, memMB=megabytes)
    with pytest.raises(error) as raised:
        TaskRunner(task).run(lambda *_: job)
    return str(raised.value).splitlines()[0], len(task.stored["attempts"]), task


def test_two_jobs_in_a_row_that_save_nothing_before_their_time_limit_end_the_task(tmp_path):
    command = f"case RUNS in 1 | 3) {SAVE};; esac; exec sleep 600"
    first_line, jobs, _ = run(tmp_path, command, Recovery(time_limit=9), TimeLimitReached, time="3s")
    assert jobs == 5
    assert "not resubmitted, as 2 jobs in a row met their time limit and changed nothing in /" in first_line


def test_a_job_that_keeps_its_state_elsewhere_has_all_its_resubmits(tmp_path):
    first_line, jobs, _ = run(tmp_path, "exec sleep 600", Recovery(time_limit=2), TimeLimitReached, time="1s")
    assert (jobs, "not resubmitted" in first_line) == (3, False)


def raising(message):
    return f"""python3 -c 'raise {message}'"""


def test_host_memory_is_doubled_at_each_resubmit(tmp_path):
    _, jobs, task = run(tmp_path, raising("MemoryError"), Recovery(out_of_memory=2), OutOfMemory)
    requests = [task.cluster.request(each["handle"].rpartition("/")[2]) for each in task.stored["attempts"]]
    assert jobs == 3
    assert all(f'"memory_mb": {size},' in request for size, request in zip((10, 20, 40), requests, strict=True))


@pytest.mark.parametrize(
    ("raised", "budget", "megabytes", "says"),
    [
        ("MemoryError", 0, 10, "MemoryError"),
        ('RuntimeError("CUDA out of memory. Tried to allocate 2.00 GiB")', 2, 10, "more host memory would not help"),
        ("MemoryError", 2, -1, "set memMB"),
    ],
)
def test_no_resubmit_by_default_or_for_gpu_memory_or_with_no_amount(tmp_path, raised, budget, megabytes, says):
    recovery = Recovery(out_of_memory=budget)
    first_line, jobs, _ = run(tmp_path, raising(raised), recovery, OutOfMemory, megabytes=megabytes)
    assert (jobs, first_line.endswith(says)) == (1, True)
