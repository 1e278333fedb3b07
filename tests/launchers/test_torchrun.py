"""Real torchrun and ft_launcher. Starting torch is costly, so each job answers several questions."""

import pytest

from airflow_torchx import Recovery
from airflow_torchx.launchers import FaultTolerance, Torchrun
from tests.bare import wait_for_line
from tests.labs import free_port
from tests.launchers.harness import HOSTILE, outcome, run, submit

pytestmark = [pytest.mark.torch, pytest.mark.slow]

TWO_BY_TWO = {"launcher": Torchrun(nproc_per_node=2), "num_replicas": 2, "workspace": "workspace"}
APART = {"exclusive": True}


def test_a_module_all_reduces_across_two_slurm_nodes_with_a_rank_for_each_gpu(slurm):
    job = {**TWO_BY_TWO, "launcher": "torchrun", "gpu": 2}
    result = run(slurm.connection, APART, entrypoint="all_reduce", args=HOSTILE, **job)["result"]
    assert (result["total"], result["args"]) == (1 + 2 + 3 + 4, HOSTILE)
    assert result["hosts"][0] == result["hosts"][1] != result["hosts"][2] == result["hosts"][3]


def test_a_script_all_reduces_across_two_ray_nodes(ray_lab):
    result = run(ray_lab.connection, APART, entrypoint="all_reduce.py", **TWO_BY_TWO)["result"]
    assert (result["total"], set(result["hosts"])) == (10, {"ray-head", "ray-worker"})


def test_a_program_all_reduces_across_two_lsf_hosts(lsf_lab):
    job = {**TWO_BY_TWO, "launcher": Torchrun(rdzv_backend="c10d")}
    result = run(lsf_lab.connection, APART, entrypoint="python", args=["all_reduce.py"], **job)["result"]
    assert (result["total"], len(set(result["hosts"]))) == (3, 2)


def test_two_jobs_share_a_host_and_a_fixed_port_is_honoured(tmp_path):
    port, job = free_port(), {"entrypoint": "all_reduce.py", "workspace": "workspace", "env": {"MEET_IN": tmp_path}}
    jobs = [submit(launcher=launcher, **job) for launcher in (Torchrun(), Torchrun(), Torchrun(rdzv_port=str(port)))]
    ports = [outcome(job)["result"]["port"] for job in jobs]
    assert len(set(ports)) == 3
    assert ports[2] == port


def test_lightning_and_accelerate_train_unchanged_inside_a_slurm_job(slurm):
    log = run(slurm.connection, APART, entrypoint="frameworks.py", **TWO_BY_TWO)["log"]
    for framework in ("Lightning", "Accelerate"):
        for rank in range(4):
            assert f"{framework} rank {rank} of 4: slope 2.0" in log


def test_the_error_is_the_exception_of_the_rank_that_failed_first():
    error = run(expected="FAILED", entrypoint="all_reduce.py", env={"FAILING_RANK": 3}, **TWO_BY_TWO)["error"]
    assert (error["message"], error["replica"]) == ("ValueError: bad batch", 1)
    assert 'raise ValueError("bad batch")' in error["traceback"]


def test_ranks_that_raise_at_once_do_not_garble_the_traceback():
    code = "def deep(n):\n    return deep(n - 1) if n else {}['key']\ndeep(2)"
    error = run(expected="FAILED", entrypoint="python", args=["-c", code], launcher=Torchrun(8))["error"]
    assert error["message"] == "KeyError: 'key'"
    assert (error["traceback"].count("Traceback"), error["traceback"].count("in deep")) == (1, 3)


def test_a_rank_that_crashes_is_named_with_its_signal():
    crash = '[ "$RANK" = 1 ] && kill -SEGV $$; exec sleep 600'
    error = run(expected="FAILED", entrypoint="sh", args=["-c", crash], launcher=Torchrun(2))["error"]
    assert (error["message"], error["exit_code"]) == ("rank 1 was killed by SIGSEGV", 139)


def test_the_checkpoint_signal_reaches_the_ranks_and_spares_their_launcher():
    recovery = Recovery(time_limit=1, checkpoint_lead=3600 - 40)
    job = {"entrypoint": "saver.py", "launcher": Torchrun(2), "workspace": "workspace", "recovery": recovery}
    pushed = run(cfg={"time": "1h"}, expected="FAILED", **job)
    assert (pushed["error"]["kind"], pushed["replicas"][0]["exit_code"]) == ("time_limit", 0)
    assert all(f"rank {rank} saved" in pushed["log"] for rank in (0, 1))


def test_an_elastic_job_trains_on_without_a_lost_host(slurm):
    elastic = {"launcher": Torchrun(), "num_replicas": 2, "min_replicas": 1, "workspace": "workspace"}
    job = submit(slurm.connection, APART, entrypoint="elastic.py", **elastic)
    wait_for_line(job, "world of 2")
    with slurm.stopped(job.status().to_dict()["replicas"][1]["host"]):
        wait_for_line(job, "world of 1")
    assert outcome(job)["result"] == 1


@pytest.mark.ft
def test_ft_launcher_restarts_a_hung_rank(tmp_path):
    launcher = FaultTolerance(
        nproc_per_node=2,
        max_restarts=1,
        rank_heartbeat_timeout="5",
        workload_check_interval=0.5,
        rank_termination_signal="kill",
        finished_flag_file=tmp_path / "finished",
        job_results_file=tmp_path / "results",
    )
    pushed = run(entrypoint="hang.py", launcher=launcher, workspace="workspace")
    assert pushed["result"] == 1
    assert "Did not get subsequent heartbeat" in pushed["log"]
    assert (tmp_path / "finished").exists()
    assert (tmp_path / "results").read_text() == f"{pushed['handle'].rpartition('/')[2]} S\n"
