"""Which signal a trainer gets ahead of the time limit, and what its exit then means."""

import shutil
import sys

import pytest
from torchx.specs import AppState

from airflow_torchx import Recovery
from tests.bare import client, role, submit
from tests.labs import wait_until

# As Hugging Face's Trainer does, it leaves its loop when signalled, and the script goes on to write its result.
TRAINER = """
import os, signal, sys, time
heard = []
for name in sys.argv[2:]:
    signal.signal(signal.Signals[name], lambda number, _: heard.append(signal.Signals(number).name))
while not heard and not os.path.exists(sys.argv[1]):
    time.sleep(0.1)
print("heard", *heard)
open(os.environ["TORCHX_RESULT_FILE"], "w").write("86")
"""
WAITS_IN_A_THREAD = """
import signal, threading
signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGUSR1])
threading.Thread(target=lambda: print(signal.sigwait([signal.SIGUSR1]).name)).start()
"""
BLOCKS_FOR_NOW = """
import os, signal, sys, time
signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGTERM])
while not os.path.exists(sys.argv[1]):
    time.sleep(0.2)
signal.pthread_sigmask(signal.SIG_UNBLOCK, [signal.SIGTERM])
"""
# As torchrun does, it gives its ranks a LOCAL_RANK, and kills them if it gets SIGTERM.
LAUNCHER = """
import os, signal, subprocess, sys
ranks = [subprocess.Popen(sys.argv[1:], env={**os.environ, "LOCAL_RANK": str(n)}) for n in range(2)]
signal.signal(signal.SIGTERM, lambda *_: [rank.kill() for rank in ranks])
sys.exit(any([rank.wait() for rank in ranks]))
"""
# As mpirun does across hosts, it has a remote shell beside its local rank, and passes SIGUSR1 on.
ACROSS_HOSTS = """
import signal, subprocess, sys
ssh, rank = subprocess.Popen([sys.argv[1], "600"]), subprocess.Popen(sys.argv[2:])
signal.signal(signal.SIGUSR1, lambda number, _: (print("passed SIGUSR1 on"), rank.send_signal(number)))
rank.wait()
ssh.kill()
"""
MPIRUN = ["mpirun.openmpi", "--allow-run-as-root", "--oversubscribe", "-n", "2"]


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("trainers")


@pytest.fixture(scope="module")
def jobs(folder):
    (folder / "train.py").write_text(TRAINER)
    (folder / "torchrun").write_text(LAUNCHER)
    (folder / "mpirun").symlink_to(sys.executable)
    (folder / "ssh").symlink_to(shutil.which("sleep"))
    cluster = client("local", time="00:05:00", job_root=str(folder / "jobs"))
    train = [sys.executable, folder / "train.py", folder / "finish"]

    def start(*command, **more):
        return submit(cluster, role(*map(str, command)), recovery=Recovery(time_limit=1, checkpoint_lead=270, **more))

    started = {
        "both": start(*train, "SIGTERM", "SIGUSR1"),
        "term": start(*train, "SIGTERM"),
        "ranks": start(sys.executable, folder / "torchrun", *train, "SIGTERM"),
        "mpi": start(*MPIRUN, *train, "SIGTERM"),
        "hydra": start("mpiexec.hydra", "-n", "2", *train, "SIGTERM"),
        "across hosts": start(folder / "mpirun", "-c", ACROSS_HOSTS, folder / "ssh", *train, "SIGUSR1"),
        "named": start(*train, "SIGUSR1", "SIGUSR2", checkpoint_signal="SIGUSR2"),
        "thread": start(sys.executable, "-c", WAITS_IN_A_THREAD),
        "neither": start(*train),
        "blocks": start(sys.executable, "-c", BLOCKS_FOR_NOW, folder / "finish"),
    }
    yield started
    (folder / "finish").touch()


@pytest.mark.parametrize(
    ("case", "name", "ranks"),
    [
        ("both", "SIGUSR1", 1),
        ("term", "SIGTERM", 1),
        ("ranks", "SIGTERM", 2),
        ("mpi", "SIGTERM", 2),
        ("hydra", "SIGTERM", 2),
        ("across hosts", "SIGUSR1", 2),
        ("named", "SIGUSR2", 1),
        ("thread", "SIGUSR1", 1),
    ],
)
def test_a_trainer_gets_the_signal_that_it_catches_and_its_result_does_not_make_it_finished(jobs, case, name, ranks):
    status = jobs[case].wait(120)
    assert "".join(jobs[case].logs()).count(name) == ranks
    assert (status.error["kind"], status.replicas[0]["exit_code"]) == ("time_limit", 0)
    assert f"The time limit is near: sent {name} to the training processes" in [e["text"] for e in status.events]


def test_a_trainer_that_catches_neither_is_told_how_to_save_and_may_still_finish(jobs, folder):
    def is_advised(job):
        return any("enable_jit_checkpoint" in event["text"] for event in job.status().events)

    job = jobs["neither"]
    wait_until(lambda: is_advised(job) and is_advised(jobs["blocks"]), "the advice")
    for case in jobs.keys() - {"neither", "blocks"}:
        jobs[case].wait(120)
    (folder / "finish").touch()
    assert (job.wait(120).state, list(job.logs())) == (AppState.SUCCEEDED, ["heard"])
    assert jobs["blocks"].wait(120).state == AppState.SUCCEEDED
