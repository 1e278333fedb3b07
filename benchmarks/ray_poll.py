"""A poll of 200 jobs on real Ray beside stock TorchX's ``describe``, and the bytes that following a log moves.

A started job keeps three Ray processes, so only a few run. The rest are our own submissions, which Ray holds in its
queue because they ask for more CPUs for their driver than it has. Stock TorchX needs Ray's own client, so it is timed
inside the lab, which spares it the relay that we go through.
"""

from __future__ import annotations

import sys

from torchx.specs import AppState

from airflow_torchx.client.watcher import Watch, follow, poll
from airflow_torchx.models.handle import new_key
from benchmarks.table import Row, render
from benchmarks.timing import medians
from tests.backends.ray.harness import Ray, app_id, recorded, shell, spec, wait_for_line
from tests.labs import ROOT
from tests.labs.ray import start_ray

JOBS, RUNNING = 200, 4


def log_traffic(ray: Ray) -> Row:
    job = ray.submit(shell("for n in `seq 100`; do seq -f %0100g 100; sleep 0.2; done"))
    backend = ray.client()
    responses = recorded(backend)
    lines = [line for update in follow(backend, Watch(app_id(job), interval=2)) for line in update.lines]
    written = 100 * 100 * 101
    if sum(line.startswith("[worker/0]") for line in lines) != 100 * 100:
        raise AssertionError("lines were lost")
    ratio = sum(len(each.content) for each in responses if each.url.path.startswith("/api/v0/logs")) / written
    measure = "Bytes fetched from Ray's log API over bytes written, following 1 MB for 20 s"
    return Row(measure, f"{ratio:.2f}x", "at most 1.1x", ratio <= 1.1)


def polling(ray: Ray) -> list[Row]:
    backend, role = ray.client(), shell("echo ready; sleep 3600")
    running = [ray.submit(role) for _ in range(RUNNING)]
    for job in running:
        wait_for_line(job, "ready")
    app_ids = [app_id(job) for job in running]
    for _ in range(JOBS - RUNNING):
        submission = backend.scheduler._request(spec(role), new_key("sweep")).submission
        backend.store.dashboard.submit({**submission, "entrypoint_num_cpus": 1000})
        app_ids.append(submission["submission_id"])
    watches = [Watch(each) for each in app_ids]
    states = [update.status.state for update in poll(backend, watches)]
    if states != [AppState.RUNNING] * RUNNING + [AppState.PENDING] * (JOBS - RUNNING):
        raise AssertionError("the poll gave wrong states")

    responses = recorded(backend)
    poll(backend, watches)
    requests = len(responses)
    ours = medians({"ours": lambda: poll(backend, watches)}, 9)["ours"]
    command = ["env", f"PYTHONPATH={ROOT}", "RAY_AUTH_MODE=token", "python3", "-m", "benchmarks.ray_poll", *app_ids]
    stock = float(ray.lab.run("client", *command).split()[-1])
    what = f"{JOBS} Ray jobs ({RUNNING} running, the rest queued)"
    return [
        Row(f"Requests per quiet poll, {what}", str(requests), "at most 3", requests <= 3),
        Row(
            f"Time per poll, {what}, against stock `describe`",
            f"{stock / ours:.0f}x faster ({ours * 1000:.0f} ms against {stock:.1f} s)",
            "at least 20x",
            stock / ours >= 20,
        ),
    ]


def stock_seconds(app_ids: list[str]) -> float:
    from torchx.schedulers.ray_scheduler import RayScheduler

    stock = RayScheduler("benchmark")
    return medians({"stock": lambda: [stock.describe(f"10.213.0.2:8265-{each}") for each in app_ids]}, 3)["stock"]


def measure() -> list[Row]:
    with start_ray() as lab:
        ray = Ray(lab)
        traffic = log_traffic(ray)
        return [*polling(ray), traffic]


if __name__ == "__main__":
    print(stock_seconds(sys.argv[1:]) if sys.argv[1:] else render(measure()))
