from torchx.specs import AppState

from airflow_torchx.hooks import TorchXHook
from tests.bare import wait_for_state
from tests.labs import wait_until

ITEM = """
echo "$1" >>ran
if [ "$1" = 2 ] && mkdir once; then
    trap 'sleep 0.5; exit 0' TERM; touch ready; while :; do sleep 600 & wait; done
fi
echo "$1" >"$TORCHX_RESULT_FILE"
"""


def test_a_requeued_sweep_goes_on_with_the_item_that_was_interrupted(slurm, sweep, tmp_path):
    hook = TorchXHook(scheduler="slurm", cfg={"job_root": str(tmp_path / "root")})
    job = sweep(ITEM, "${item}", each=range(4), hook=hook)
    wait_until((tmp_path / "ready").exists)
    job_id = job.status().scheduler_id
    slurm.run("scontrol", "requeue", job_id)
    wait_for_state(job, "PENDING")
    slurm.restart_soon(job_id)
    status = job.wait(180)
    assert (status.state, status.result) == (AppState.SUCCEEDED, [0, 1, 2, 3])
    assert (tmp_path / "ran").read_text().split() == ["0", "1", "2", "2", "3"]
    assert [item.result for item in job.items()] == [0, 1, 2, 3]
