"""Cut links, a firewall and names that do not resolve, on a Slurm whose nodes each have a network of their own."""

import contextlib
import fcntl
import io
import json
import time
from argparse import Namespace
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import pytest
from torchx.specs import AppState

from airflow_torchx.cli.check import check
from airflow_torchx.client.cancel import cancel
from airflow_torchx.exceptions import TorchXError
from airflow_torchx.models.handle import Handle
from tests.bare import client, shell, submit, wait_for_line
from tests.labs import wait_until
from tests.labs.slurm import start_slurm

pytestmark = [pytest.mark.slurm, pytest.mark.slow, pytest.mark.timeout(600)]

CLOSED_PORTS = 31990, 31991


@pytest.fixture(scope="module")
def lab():
    with start_slurm(nodes=4, accounting=False, network=True, conf="SlurmdTimeout=75") as lab, lab.activated():
        yield lab


def on(*hosts, requeue=False, **cfg):
    placed = [f"--nodelist={','.join(hosts)}", f"--nodes={len(hosts)}", "--ntasks-per-node=1"]
    return client("slurm", sbatch_args=[*placed, "--requeue" if requeue else "--no-requeue"], **cfg)


def check_two_nodes(*cfg):
    """Return the steps that `airflow torchx check --nodes 2` reports, by name."""
    cfg = ["sbatch_args=--nodelist=n1,n4", *cfg]
    args = Namespace(conn_id=None, scheduler="slurm", cfg=cfg, timeout="5m", image=None, nodes="2", output="json")
    with contextlib.redirect_stdout(io.StringIO()) as out, contextlib.suppress(TorchXError):
        check(args)
    return {step["step"]: step for step in json.loads(out.getvalue())}


def is_locked(path):
    with open(path) as file, contextlib.suppress(BlockingIOError):
        fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        return False
    return True


@pytest.fixture(scope="module")
def faults(lab, tmp_path_factory):
    """At one time, n2 is cut off for 45 s, n3 until its jobs have dealt with that, and n1 drops two ports."""
    folder = tmp_path_factory.mktemp("faults")
    rule = ["ipproto", "tcp", "sport", "-".join(map(str, CLOSED_PORTS)), "blackhole"]
    lab.inside("nsenter", f"--net={lab.state}/run/n1.net", "ip", "rule", "add", *rule)

    def start(name, cluster, **more):
        script = f"""
            trap '' TERM
            exec 9>{folder}/{name}.$TORCHX_REPLICA_ID
            flock -n 9 || echo overlapped
            echo "ready on $SLURMD_NODENAME"
            until [ -e {folder}/finish ]; do sleep 1; done
        """
        return submit(cluster, shell(script, **{"replicas": 2, **more}))

    def cut_briefly():
        with lab.unplugged("n2"):
            (folder / "cut").touch()
            time.sleep(45)

    def resubmit(name, job):
        """Do as a task does after a node failure, and return the error and whether the old copy is left."""
        error = job.wait(240).error
        cancel(client("slurm"), Handle.parse(job.handle).app_id, ended=True)
        return error, is_locked(folder / f"{name}.0")

    def move_to_n4(job):
        wait_until(lambda: job.status().state == AppState.PENDING, "the requeue", timeout=240, interval=1)
        lab.restart_soon(job.status().scheduler_id, "ReqNodeList=n4")
        wait_for_line(job, "ready on n4")

    alone, requeued = start("alone", on("n3"), replicas=1), start("requeued", on("n3", requeue=True), replicas=1)
    leading, revoked = start("leading", on("n3", "n4")), start("revoked", on("n1", "n3"))
    firewalled = start("firewalled", on("n1", "n4", leader_port=CLOSED_PORTS[0]))
    short_cut, plain = start("short_cut", on("n1", "n2")), start("plain", on("n1", "n3"))
    spared = start("spared", on("n1", "n3", "n4"), replicas=3, min_replicas=2, policy="HOT_SPARE", max_retries=1)
    # Its exit on n2 is reported into the cut.
    leaves = f"echo ready; until [ -e {folder}/cut ]; do sleep 1; done"
    ends_unheard = submit(on("n1", "n2"), shell(leaves, replicas=2))
    for job in short_cut, plain, spared, ends_unheard, revoked:
        wait_for_line(job, "ready", replica=1)
    for job in alone, requeued, leading:
        wait_for_line(job, "ready")
    seen = SimpleNamespace(spared_job=spared, requeued_job=requeued)
    with ThreadPoolExecutor(5) as pool, lab.unplugged("n3"):
        cut = pool.submit(cut_briefly)
        checked = pool.submit(check_two_nodes, f"leader_port={CLOSED_PORTS[1]}")
        resubmits = [pool.submit(resubmit, "alone", alone), pool.submit(resubmit, "leading", leading)]
        moved = pool.submit(move_to_n4, requeued)
        client("slurm").stop(Handle.parse(revoked.handle).app_id, ended=True)
        wait_until(lambda: not is_locked(folder / "revoked.1"), "the revoked copy to die")
        seen.outlived_revoked = is_locked(folder / "plain.1")
        seen.firewalled = firewalled.wait(120)
        seen.plain = plain.wait(240)
        seen.plain_ran_on = is_locked(folder / "plain.1")
        wait_for_line(spared, "ready on n4", replica=1)
        cut.result()
        moved.result()
        seen.resubmits = [each.result() for each in resubmits]
        seen.checked = checked.result()
    (folder / "finish").touch()
    seen.short_cut, seen.spared = short_cut.wait(120), spared.wait(120)
    seen.ends_unheard = ends_unheard.wait(120)
    seen.requeued = requeued.wait(120)
    return seen


def test_nodes_that_cannot_resolve_each_other_meet_at_slurms_addresses(lab):
    hosts = lab.state / "etc/hosts"
    known = hosts.read_text()
    hosts.write_text("".join(line for line in known.splitlines(keepends=True) if " n" not in line))
    try:
        steps = check_two_nodes()
    finally:
        hosts.write_text(known)
    assert (steps["network"]["detail"], steps["log"]["ok"]) == ("n4 reached n1", True)


def test_a_job_outlasts_a_link_that_is_down_for_45_seconds(faults):
    assert (faults.short_cut.state, faults.short_cut.restarts) == (AppState.SUCCEEDED, 0), faults.short_cut.error


def test_an_exit_during_the_cut_is_heard_once_the_link_is_back(faults):
    assert faults.ends_unheard.state == AppState.SUCCEEDED, faults.ends_unheard.error


def test_a_spare_starts_only_once_the_copy_on_a_cut_off_node_is_dead(faults):
    assert list(faults.spared_job.logs(replica=1)) == ["ready on n3", "ready on n4"]
    assert (faults.spared.state, faults.spared.restarts) == (AppState.SUCCEEDED, 1), faults.spared.error


def test_nothing_runs_on_a_cut_off_node_once_its_job_can_be_resubmitted(faults):
    assert (faults.plain.error["kind"], faults.plain.error["host"]) == ("node_failure", "n3")
    assert not faults.plain_ran_on


def test_a_job_whose_leader_is_cut_off_is_dead_before_it_is_resubmitted_and_blames_that_host(faults):
    for error, ran_on in faults.resubmits:
        assert (error["kind"], error["host"], ran_on) == ("node_failure", "n3", False)


def test_a_requeued_job_starts_only_once_its_run_on_a_cut_off_node_is_dead(faults):
    assert list(faults.requeued_job.logs()) == ["ready on n3", "ready on n4"]
    assert faults.requeued.state == AppState.SUCCEEDED, faults.requeued.error


def test_a_cut_off_replica_of_a_revoked_job_does_not_wait_for_its_links_timeout(faults):
    assert faults.outlived_revoked


def test_a_firewall_ends_the_job_with_its_cause_and_no_host_is_blamed(faults):
    error = faults.firewalled.error
    assert (error["kind"], error["host"]) == ("application", None)
    assert f"n4 cannot reach the job's leader on port {CLOSED_PORTS[0]}" in error["message"]
    assert "leader_port" in error["message"]


def test_check_finds_the_firewall_beforehand(faults):
    *passed, failed = faults.checked.values()
    assert all(step["ok"] for step in passed)
    assert (failed["step"], failed["ok"]) == ("network", False)
    assert "n4 cannot reach" in failed["detail"]
