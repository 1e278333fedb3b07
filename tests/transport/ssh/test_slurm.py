"""Slurm behind a login node, over a network that is cut at the worst moments."""

import random
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import pytest
from torchx.specs import AppState

from airflow_torchx.client.factory import client_for
from airflow_torchx.client.watcher import Watch, follow
from airflow_torchx.exceptions import InvalidJob
from airflow_torchx.models.handle import app_id_of, new_key
from benchmarks.ssh_poll import poll_costs, through, workspace_costs
from tests.bare import cluster, role, shell, spec, submit
from tests.labs import wait_until
from tests.labs.sshd import Relay

pytestmark = pytest.mark.ssh


@pytest.fixture
def network(slurm_lab):
    with Relay(slurm_lab.ssh_port) as relay:
        yield relay


@pytest.mark.parametrize("queued", [False, True], ids=["before sbatch queues", "after sbatch queued"])
def test_a_cut_in_mid_submit_gives_exactly_one_job(slurm_lab, network, tmp_path, queued):
    key, real = new_key("cut"), '"$REAL" "$@"'
    pause = f"touch {tmp_path}/reached; until [ -e {tmp_path}/go ]; do sleep 0.1; done"
    script = f"{real}; {pause}" if queued else f'script=$(cat); {pause}; echo "$script" | {real}'
    with slurm_lab.wrapped("sbatch", script), ThreadPoolExecutor(1) as thread:
        submitting = thread.submit(submit, through(network, slurm_lab), shell(f"echo ran >>{tmp_path}/runs"), key=key)
        try:
            wait_until((tmp_path / "reached").exists, "sbatch")
            network.cut()
            wait_until(lambda: network.connections > 1, "a new connection")
            trips = network.round_trips
            wait_until(lambda: network.round_trips > trips + 20 or submitting.done(), "the second try")
        finally:
            (tmp_path / "go").touch()
        assert submitting.result().wait(180).state == AppState.SUCCEEDED
    assert len(slurm_lab.queue("--states=all", f"--name={app_id_of(key)}")) == 1
    assert (tmp_path / "runs").read_text() == "ran\n"


def test_cuts_in_mid_poll_lose_no_line_and_fail_nothing(slurm_lab, network, tmp_path):
    client, chance = through(network, slurm_lab), random.Random(0)
    script = (
        f"for n in 0 1 2 3; do until [ -e {tmp_path}/$n ]; do sleep 0.1; done; seq $((n*9000+1)) $((n*9000+9000)); done"
    )
    watch, lines, notices = Watch(client.start(spec(shell(script)), new_key("cut")).app_id), [], 0
    for update in follow(client, watch, 300):
        lines += [line for line in update.lines if line.startswith("[")]
        notices += any("No answer from the cluster" in line for line in update.lines)
        batch, rest = divmod(len(lines), 9000)
        if not rest and batch < 4 and not (tmp_path / str(batch)).exists():
            network.cut_after = network.received + chance.randrange(3000, 20000)  # Within the answer with these lines.
            (tmp_path / str(batch)).touch()
    assert update.status.state == AppState.SUCCEEDED
    assert lines == [f"[worker/0] {number}" for number in range(1, 36001)]
    assert network.connections > 2
    assert notices


def test_a_poll_takes_few_round_trips_and_carries_little_but_the_new_lines(slurm_lab):
    trips, bytes_per_byte = poll_costs(slurm_lab, 8)
    assert trips <= 3
    assert 1 <= bytes_per_byte <= 1.1


def test_an_unchanged_workspace_is_not_sent_again(slurm_lab):
    size, first, second = workspace_costs(slurm_lab)
    assert first > size > 100 * second


def test_missing_sbatch_and_unwritable_job_root_each_have_their_message(sshd):
    def refusal(**cfg):
        with pytest.raises(InvalidJob) as raised:
            submit(client_for(replace(cluster("slurm", **cfg), endpoint=sshd.endpoint())), role("true"))
        return str(raised.value)

    (sshd.home("bash") / ".profile").write_text("PATH=~/bin\n")
    assert "sbatch was not found on bash@127.0.0.1" in refusal(python="/usr/bin/python3")
    assert "cfg[\"job_root\"]='/etc/jobs' is not writable" in refusal(python="/usr/bin/python3", job_root="/etc/jobs")
