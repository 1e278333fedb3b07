"""Jobs that share real Ray's nodes with others: their memory, GPUs and ports."""

import re
from pathlib import Path

from torchx.specs import AppState

from tests.backends.ray.harness import events, shell, wait_for_line
from tests.labs import wait_until

ON_WORKER = {"widget": 0.01}


def test_a_full_node_ends_the_replica_that_filled_it_and_spares_its_neighbour(ray, tmp_path):
    """The monitor is Ray's own. To fill the lab's worker, and not the machine, that node is shown other figures."""
    hold = f"until [ -e {tmp_path}/%s ]; do sleep 0.2; done"
    fill = 'python3 -c \'import time; kept = b"x" * (%d << 20); print("filled"); time.sleep(600)\''
    small = ray.submit(shell(f"echo holding; {hold % 'grow'}; {fill % 500}", devices=ON_WORKER))
    large = ray.submit(
        shell("echo holding; sleep 600", name="reader", devices=ON_WORKER),
        shell(fill % 600, name="trainer", devices=ON_WORKER),
    )
    wait_for_line(small, "holding")
    wait_until(lambda: "filled" in list(large.logs("trainer")), "the memory to be taken", timeout=300, interval=0.5)
    figures = Path("/proc/meminfo").read_text()
    (tmp_path / "full").write_text(re.sub(r"(?m)^(MemFree|MemAvailable|Cached|Buffers):.*", r"\1: 1024 kB", figures))

    def run_out_of_memory(job):
        ray.lab.run("worker", "mount", "--bind", tmp_path / "full", "/proc/meminfo")
        try:
            wait_until(lambda: "ray-worker ran out of memory" in events(small.status()), "Ray's monitor", timeout=120)
            if job is small:
                job.wait(timeout=120)
        finally:
            ray.lab.run("worker", "umount", "--lazy", "/proc/meminfo")
        return job.wait(timeout=120).error

    error = run_out_of_memory(large)
    assert (error["kind"], error["role"], error["host"]) == ("out_of_memory", "trainer", "ray-worker")
    assert small.status().state == AppState.RUNNING
    # The neighbour has lost its actor to the monitor, and is still ended when its own turn comes.
    (tmp_path / "grow").touch()
    wait_for_line(small, "filled")
    assert run_out_of_memory(small)["kind"] == "out_of_memory"


def test_jobs_with_one_leader_port_run_side_by_side_and_see_no_gpu_that_they_did_not_reserve(ray, tmp_path):
    meet = f"mktemp -p {tmp_path} > /dev/null; until [ `ls {tmp_path} | wc -l` = 2 ]; do sleep 0.2; done"
    role = shell(f"echo [${{CUDA_VISIBLE_DEVICES-all}}]; {meet}", devices=ON_WORKER)
    jobs = [ray.submit(role, cfg={"leader_port": 29517, "time": "5m"}) for _ in range(2)]
    assert [job.wait(timeout=400).error for job in jobs] == [None, None]
    assert [list(job.logs()) for job in jobs] == [["[]"], ["[]"]]
