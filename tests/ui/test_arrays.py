"""What the tab's routes tell of an array script on a real Slurm."""

import json

from airflow_torchx.hooks import TorchXHook
from tests.ui.job_views import running_task, tab_client

SCRIPT = """#!/bin/sh
#SBATCH --array=3,5 --mem=50M
echo "element $SLURM_ARRAY_TASK_ID"
echo "{\\"loss\\": $SLURM_ARRAY_TASK_ID}" >>"$TORCHX_METRICS_FILE"
echo "$SLURM_ARRAY_TASK_ID" >"$TORCHX_RESULT_FILE"
"""


def test_an_arrays_elements_are_counted_compared_and_opened(slurm, monkeypatch, tmp_path):
    monkeypatch.setenv("AIRFLOW_CONN_ARRAYS", json.dumps(slurm.connection))
    job = TorchXHook("arrays").submit(script=SCRIPT, workdir=str(tmp_path))
    job.wait(300)
    with tab_client(running_task(job.handle, conn_id="arrays", scheduler="slurm", cfg={})) as client:
        assert client.get("/api/overview").json()["job"]["progress"]["done"] == 2
        sweep = client.get("/api/sweep/items", params={"sort": "metric:loss", "descending": True}).json()
        assert [(row["index"], row["cells"]) for row in sweep["rows"]] == [(5, [5, 5, 5]), (3, [3, 3, 3])]
        assert [curve["y"] for curve in sweep["curves"]] == [[5], [3]]
        assert client.get("/api/log", params={"replica": "item 5"}).json()["lines"] == ["element 5"]
