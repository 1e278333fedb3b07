"""Node checks and hosts at fault: the replica group's decisions, the checks themselves, and real local jobs."""

import os

import pytest

from airflow_torchx.backends.planning import make_plan
from airflow_torchx.exceptions import InvalidJob
from airflow_torchx.runtime import node_check
from airflow_torchx.runtime.job_root import JobRoot
from airflow_torchx.runtime.record import failure
from airflow_torchx.runtime.replica_group import ReplicaGroup
from tests import bare
from tests.labs import wait_until
from tests.labs.gpus import FakeGpus
from tests.runtime.test_replica_group import blamed, exits, orders, role

ECC = failure("node_failure", "CUDA error: uncorrectable ECC error encountered", exit_code=1)
LOST = "Unable to determine the device handle for GPU 0000:3B:00.0: GPU is lost.  Reboot the system to recover this GPU"


def on_hosts(hosts, *, checked=False, **fields):
    checks = {number: {} for number in range(len(hosts))} if checked else {}
    group = ReplicaGroup([role(slots=len(hosts), **fields)], 5, lambda _: checks)
    for number, host in enumerate(hosts):
        group.joined(number, host, host, 100)
    return group


def report(group, *bad):
    for slot in group.slots:
        error = failure("node_failure", "no GPU", host=slot.host) if slot.host in bad else None
        group.checked(slot.number, [{"error": error, "note": None}])


def breaks(group, slot):
    group.exited(slot, {"exit_code": 1, "error": ECC, "result": None}, port=200)


def test_no_replica_starts_until_every_host_has_passed():
    group = on_hosts("ab", checked=True)
    group.checked(0, [])
    assert (orders(group), group.ended) == ([("check", 0), ("check", 1)], False)
    group.checked(1, [])
    assert orders(group) == [("start", 0), ("start", 1)]


def test_a_spare_takes_the_place_of_a_host_that_fails_its_check_with_no_restart():
    group = on_hosts("abcd", checked=True, replicas=2, policy="HOT_SPARE")
    orders(group)
    report(group, "a", "c")
    assert (orders(group), group.restarts, list(group.failed_hosts)) == ([("start", 3), ("start", 1)], 0, ["a", "c"])


def test_with_too_few_spares_the_job_fails_for_a_host_that_it_needed():
    group = on_hosts("abc", checked=True, replicas=2, policy="HOT_SPARE")
    orders(group)
    report(group, "b", "c")
    assert (blamed(group), orders(group)) == (("node_failure", None, "b"), [])


@pytest.mark.parametrize("event", [lambda g: g.slot_lost(1), lambda g: g.interrupt(failure("preempted", "SIGTERM"))])
def test_a_job_that_ends_during_its_checks_starts_nothing(event):
    group = on_hosts("ab", checked=True)
    orders(group)
    event(group)
    report(group)
    assert (group.ended, bool(group.error), orders(group)) == (True, True, [])


@pytest.mark.parametrize("policy", ["APPLICATION", "ROLE", "REPLICA"])
def test_a_replica_is_not_restarted_on_a_host_whose_gpu_is_at_fault(policy):
    group = on_hosts("ab", policy=policy, max_restarts=5)
    breaks(group, 1)
    exits(group, 0, 143)
    assert (blamed(group), group.restarts) == (("node_failure", 1, "b"), 0)


def test_only_a_spare_on_another_host_takes_over_from_a_faulty_gpu():
    group = on_hosts("abbc", replicas=2, policy="HOT_SPARE", max_restarts=5)
    orders(group)
    breaks(group, 1)
    assert (orders(group), group.failed_hosts) == ([("start", 3)], {"b": ECC["message"]})
    exits(group, 3, 1, "ValueError: bad batch")
    assert orders(group) == [("start", 3)]


def listing(count):
    return "\n".join(f"GPU {n}: NVIDIA H100 80GB HBM3 (UUID: GPU-{n})" for n in range(count))


@pytest.mark.parametrize(
    ("code", "output", "wanted", "visible", "problem"),
    [
        (0, listing(8), 8, [], None),
        (0, listing(7), 8, [], "lists 7 of the 8"),
        (0, listing(7), 1, ["7"], "was given GPU 7"),
        (0, listing(1), 1, ["3"], None),  # cgroups hide the others.
        (0, f"{listing(1)}\n  MIG 1g.10gb Device 0: (UUID: MIG-a)\n  MIG 1g.10gb Device 1: (UUID: MIG-b)", 2, [], None),
        (14, f"{listing(2)}\nWARNING: infoROM is corrupted at gpu 0000:04:00.0", 2, [], None),
        (6, "No devices were found", 1, [], "lists 0 of the 1"),
        (255, f"{listing(1)}\n{LOST}", 1, ["0"], "GPU is lost"),
        (9, "NVIDIA-SMI has failed because it couldn't communicate with the NVIDIA driver.", 1, ["0"], "driver"),
    ],
)
def test_what_nvidia_smi_says(code, output, wanted, visible, problem):
    found = node_check.gpu_problem(code, output, wanted, visible)
    assert problem in found if problem else found is None


@pytest.fixture
def gpus(tmp_path, monkeypatch):
    fake = FakeGpus(tmp_path / "gpus", count=2)
    monkeypatch.setenv("PATH", f"{fake.bin}:{os.environ['PATH']}")
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    return fake


def check(folder, lines=None):
    job = bare.spec(bare.role("true"), secret_env={"TOKEN": "hunter2hunter2"})
    plan = make_plan(
        job, "key", "local://airflow/a", JobRoot(str(folder)), bare.cluster("local", node_check=lines).options
    )
    return node_check.check(plan, plan["roles"][0], "n1", 2)


def test_the_first_line_that_fails_ends_the_check_and_secrets_stay_secret(tmp_path):
    error = check(tmp_path, ["true", 'echo "link down: $TOKEN"; (exit 3)', "echo fine"])["error"]
    assert (error["host"], error["exit_code"]) == ("n1", 3)
    assert error["message"] == 'cfg["node_check"] failed: link down: ***'


@pytest.mark.parametrize(
    "lines",
    ["no-such-diagnostic -r 1", "no-such-ibstat | grep -q Active", "if then", "/etc/passwd", "sleep 600", "kill -9 $$"],
)
def test_lines_that_cannot_run_pass_with_a_note(tmp_path, monkeypatch, lines):
    monkeypatch.setattr(node_check, "LINES_TIMEOUT", 0.5)
    found = check(tmp_path, lines)
    assert (found["error"], found["note"].partition(",")[0]) == (None, "n1 passes unchecked")


@pytest.mark.parametrize("fault", [FakeGpus.hang, lambda g: g.fail("Driver/library version mismatch", 18)])
def test_an_nvidia_smi_with_no_usable_answer_passes_with_a_note(tmp_path, monkeypatch, gpus, fault):
    monkeypatch.setattr(node_check, "GPU_TIMEOUT", 0.5)
    fault(gpus)
    found = check(tmp_path)
    assert (found["error"], found["note"].partition(",")[0]) == (None, "n1 passes unchecked")


def test_only_a_job_with_gpus_and_no_check_of_its_own_has_the_gpu_check(tmp_path, gpus):
    def run(gpu, **cfg):
        return bare.finish(bare.client("local", job_root=str(tmp_path), **cfg), bare.role("true", gpu=gpu))[1]

    assert run(3).error is None  # `local` lets a job ask for more GPUs than there are.
    gpus.fail(LOST)
    assert (run(0).error, run(2, node_check="true").error, gpus.calls().count("-L")) == (None, None, 1)
    failed = run(2)
    assert (failed.error["kind"], failed.error["message"]) == ("node_failure", f"the GPU check failed: {LOST}")
    assert [replica["exit_code"] for replica in failed.replicas] == [None]


def test_a_host_is_checked_once_and_a_cancel_ends_the_check(tmp_path):
    pids = tmp_path / "pids"
    client = bare.client("local", job_root=str(tmp_path), node_check=f"echo $$ >>{pids}; exec sleep 600")
    job = bare.submit(client, bare.role("true", replicas=3))
    wait_until(lambda: pids.exists() and pids.read_text(), "the check")
    job.cancel()
    (pid,) = pids.read_text().split()
    wait_until(lambda: not os.path.exists(f"/proc/{pid}"), "the check to end")


@pytest.mark.parametrize("cfg", [{"node_check": {"a": 1}}, {"quarantine": -1}, {"quarantine": "a while"}])
def test_bad_options_are_refused(cfg):
    with pytest.raises(InvalidJob, match=next(iter(cfg))):
        bare.cluster("local", **cfg)
