"""A sweep behaves the same on every scheduler."""

import json
from dataclasses import replace

from torchx.specs import AppState

from airflow_torchx.client.job import Job
from airflow_torchx.models.handle import new_key
from airflow_torchx.spec import JobParams, build_spec

ITEM = """
echo "$1" >>"$2/ran"
echo "item $1"
echo "{\\"loss\\": $1}" >"$TORCHX_METRICS_FILE"
[ "$1" != 2 ] || [ -e "$2/mended" ] || exit 7
echo "$1" >"$TORCHX_RESULT_FILE"
"""


def test_a_second_job_of_a_sweep_runs_only_what_had_failed(cluster, marks):
    hook, client = cluster.hook, cluster.hook.client
    args = ["-c", ITEM, "-", "${item}", str(marks)]
    params = JobParams(entrypoint="sh", args=args, each=range(6), num_replicas=2, cpu=1, memMB=256)
    spec = replace(build_spec(params, hook.cluster, folder=None, default_name="sweep"), lineage=new_key("sweep"))

    def run():
        cluster.jobs.append(Job(client, client.handle(client.start(spec, new_key("sweep")).app_id)))
        return cluster.jobs[-1].wait(300)

    first = run()
    assert (first.state, first.result) == (AppState.FAILED, [0, 1, None, 3, 4, 5])
    assert (first.error["kind"], first.error["message"][:7], first.error["exit_code"]) == ("application", "item 2:", 7)
    assert [(each["index"], each["state"], each["exit_code"]) for each in first.items] == [(2, "FAILED", 7)]

    marks.add("mended")
    second = run()
    assert (second.state, second.result, second.items) == (AppState.SUCCEEDED, list(range(6)), [])
    assert second.progress == {"total": 6, "done": 6, "running": 0, "failed": 0, "waiting": 0, "seconds_left": None}
    assert sorted((marks.folder / "ran").read_text().split()) == list("0122345")

    job = hook.job(second.handle)
    items = job.items()
    assert [(item.value, item.state, item.result) for item in items] == [(n, "SUCCEEDED", n) for n in range(6)]
    assert [list(job.logs(item=index)) for index in (2, 5)] == [["item 2"], ["item 5"]]
    metrics = client.read([item.log_range(0, 1000, "metrics") for item in items])
    assert [json.loads(chunk.data) for chunk in metrics] == [{"loss": n} for n in range(6)]
