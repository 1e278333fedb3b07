"""What a job used still counts after its task is cleared."""

from tests.labs import wait_until
from tests.task.memory import MemoryTask


def test_jobs_from_before_a_clear_are_kept_for_the_report_and_counted_once(tmp_path):
    task = MemoryTask(tmp_path)
    first = task.next_try("exit 1")
    first.record_end(first.watch())
    second = task.next_try("sleep 600")
    wait_until(lambda: second.poll_once().runs, "the second job to start")
    task.clear()
    third = task.next_try()
    third.record_end(third.watch())

    assert [each["state"] for each in task.stored["cleared"]] == ["FAILED", "CANCELLED"]
    assert all(each["usage"]["run_seconds"] is not None for each in task.stored["cleared"])
    assert [each["state"] for each in task.counted] == ["FAILED", "CANCELLED", "SUCCEEDED"]
    assert third.outputs(0)["usage"] == task.counted[-1]["usage"]
