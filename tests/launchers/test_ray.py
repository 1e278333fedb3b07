"""SlurmRay. Ray only ever starts in a lab's namespace, which has no route out."""

from pathlib import Path

import psutil
import pytest

from airflow_torchx.launchers import SlurmRay
from tests.launchers.harness import outcome, run, submit

pytestmark = pytest.mark.ray

DRIVER = {"entrypoint": "ray_driver.py", "workspace": "workspace", "num_replicas": 2}
LEAN = {"RAY_enable_worker_prestart": 0, "RAY_prestart_worker_first_driver": 0}


def processes_of(handle):
    found = psutil.process_iter(["environ", "status", "cmdline"])
    alive = (each.info for each in found if each.info["status"] != psutil.STATUS_ZOMBIE)
    return [each["cmdline"] for each in alive if (each["environ"] or {}).get("TORCHX_JOB_ID") == handle]


def test_two_private_clusters_share_two_nodes_and_each_returns_its_own_exit_code(slurm, tmp_path):
    cfg = {"sbatch_args": ["--nodelist=n1,n2", "--nodes=2", "--ntasks-per-node=1"]}

    def start(greeting, exit_code, cpu, **options):
        launcher = SlurmRay(env_vars={"GREETING": greeting, **LEAN}, head_setup="export FROM_SETUP=yes", **options)
        size = {"cpu": cpu, "memMB": "1G"}
        return submit(slurm.connection, cfg, launcher=launcher, args=[exit_code, tmp_path], **size, **DRIVER)

    jobs = start("one", 0, 1, gcs_server_port=6379, dashboard_port="8265"), start("two", 42, 2)
    first, second = outcome(jobs[0]), outcome(jobs[1], "FAILED")

    assert (second["error"]["exit_code"], second["error"]["replica"]) == (42, 0)
    assert first["result"]["address"].endswith(":6379")
    assert first["result"]["dashboard"] == ["http://127.0.0.1:8265", 401]
    for pushed, greeting, cpus in ((first, "one", 2), (second, "two", 4)):
        seen = pushed["result"]
        assert seen["nodes"] == [[host, greeting, str(Path.home())] for host in ("n1", "n2")]
        assert (seen["cpus"], seen["from_setup"]) == (cpus, "yes")
        assert processes_of(pushed["handle"]) == []
        dashboard_log = Path(pushed["job_dir"], "replicas/worker.0/ray_logs/dashboard.log").read_text()
        assert "Usage reporting is disabled" in dashboard_log


def test_a_head_that_is_not_ready_in_time_fails_the_job_and_leaves_no_process(slurm):
    pushed = run(slurm.connection, expected="FAILED", launcher=SlurmRay(head_init_wait_time=0.01), **DRIVER)
    assert "raise SlurmRay.head_init_wait_time" in pushed["error"]["message"]
    assert processes_of(pushed["handle"]) == []


def test_on_a_ray_connection_the_command_runs_once_and_the_gpus_stay_free(ray_lab):
    launcher = SlurmRay(env_vars={"GREETING": "hello"})
    pushed = run(ray_lab.connection, launcher=launcher, args=[0], gpu=2, **DRIVER)
    assert len(pushed["replicas"]) == 1
    assert [node[:2] for node in pushed["result"]["nodes"]] == [["ray-head", "hello"], ["ray-worker", "hello"]]
    assert pushed["result"]["free_gpus"] == 2
