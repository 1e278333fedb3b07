from airflow_torchx.hooks import TorchXHook
from tests.labs import wait_until


def test_status_shows_a_sweeps_progress_and_logs_prints_one_item(torchx):
    script = 'echo "I am $TORCHX_ITEM"; case $TORCHX_ITEM in bad) exit 3 ;; slow) sleep 600 ;; esac'
    job = TorchXHook("cluster").submit(entrypoint="sh", args=["-c", script], each=["good", "bad", "slow", "late"])
    try:
        progress = "Items:        1 done, 1 running, 1 failed, 1 waiting; about"
        wait_until(lambda: all(text in torchx("status", job.handle).out for text in (progress, "exited with code 3")))
        assert torchx("status", job.handle, "-o", "json").json["progress"]["total"] == 4
        assert torchx("logs", job.handle, "--item", "1").out == "I am bad\n"
        assert "its items go from 0 to 3" in torchx("logs", job.handle, "--item", "4").error
    finally:
        job.cancel()
