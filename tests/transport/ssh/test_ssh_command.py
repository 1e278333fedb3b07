"""The extra ssh_command, with OpenSSH's own client on a control socket."""

import multiprocessing
import os
import random
import shutil
import subprocess
from contextlib import contextmanager

import pytest

from airflow_torchx.exceptions import ClusterUnreachable, InvalidJob
from airflow_torchx.runtime import atomic_files, remote_ops
from airflow_torchx.spec import ConnectionFields, resolve_cluster
from airflow_torchx.transport import transport_for
from tests.labs import free_port, wait_until
from tests.transport.ssh.test_calls import answers, gone, server, shell

pytestmark = pytest.mark.ssh


def through(command, **extra):
    connection = ConnectionFields("hpc", extra={"scheduler": "slurm", "ssh_command": command, **extra})
    return transport_for(resolve_cluster(connection))


class Site:
    """Only the person who opens the socket has a key, so the connection's command cannot log in by itself."""

    def __init__(self, sshd, socket):
        self.sshd, self.socket = sshd, socket
        options = f"-oUserKnownHostsFile={sshd.state}/known_hosts -oIdentityFile=none"
        self.command = f"ssh -F none {options} -S {socket} -p {sshd.port} bash@127.0.0.1"

    @contextmanager
    def logged_in(self):
        with subprocess.Popen([*self.command.split(), "-qMN", "-i", self.sshd.state / "user_key"]) as master:
            try:
                wait_until(self.socket.exists, "the control socket")
                yield
            finally:
                master.terminate()


@pytest.fixture
def site(sshd):
    return Site(sshd, sshd.state / f"cm-{os.urandom(4).hex()}")


def test_calls_travel_over_the_control_socket_with_no_login_of_their_own(site, sshd):
    path, data = f"{sshd.home('bash')}/blob", random.Random(0).randbytes(3_000_000)
    with site.logged_in():
        logins, transport = sshd.logins, through(site.command)
        transport.call(atomic_files.write, path, data)
        assert transport.call(remote_ops.read, [(path, 0, len(data), False)]) == [[0, data, len(data)]]
        assert (transport.remote, server(transport), sshd.logins) == (True, server(through(site.command)), logins)


def test_a_closed_socket_is_an_outage_until_someone_logs_in_again_and_no_password_is_tried(site, sshd):
    def complaint():
        with pytest.raises(ClusterUnreachable) as raised:
            server(transport)
        return str(raised.value)

    transport = through(site.command)
    with site.logged_in():
        assert answers(transport)
    wait_until(lambda: "open its control socket again" in complaint())
    with site.logged_in():
        wait_until(lambda: answers(transport))
    assert "Failed password" not in sshd.text("log")


def test_a_new_job_is_refused_without_the_socket_and_the_login_is_not_tried_again_at_once(site, sshd, monkeypatch):
    monkeypatch.setattr("airflow_torchx.transport.ssh.transport._FIRST_PAUSE", 600)
    with pytest.raises(InvalidJob, match=r"Permission denied.*open its control socket again"):
        server(through(site.command))
    with site.logged_in(), pytest.raises(InvalidJob, match="Permission denied"):
        server(through(site.command))


def test_a_killed_worker_leaves_nothing_behind_though_its_fork_lives(site):
    fork = multiprocessing.get_context("fork")
    pids, (release, hold) = fork.SimpleQueue(), os.pipe()

    def worker():
        pids.put(server(through(site.command)))
        if not os.fork():
            os.close(hold)
            os.read(release, 1)
        os._exit(0)

    with site.logged_in():
        fork.Process(target=worker).start()
        try:
            pid = pids.get()
            wait_until(lambda: gone(pid), "the worker's Python to leave the login node", timeout=60)
        finally:
            os.close(hold)
            os.close(release)


@pytest.mark.parametrize("client", ["built-in", "ssh_command"])
def test_commands_inherit_the_logins_exported_functions_and_bash_env(ssh, site, sshd, client):
    home = sshd.home("bash")
    (home / "bash_env").write_text("FROM_BASH_ENV=yes\n")
    (home / ".bash_profile").write_text(
        'module() { echo "loaded $1"; }; export -f module; export BASH_ENV=~/bash_env\n'
    )
    try:
        with site.logged_in():
            transport = ssh() if client == "built-in" else through(site.command)
            done = transport.call(remote_ops.run, ["bash", "-c", "module $FROM_BASH_ENV"], "", 60, {})
    finally:
        (home / ".bash_profile").unlink()
    assert done["stdout"] == "loaded yes\n"


def test_any_client_will_do_and_gets_its_words_as_text_and_none_of_airflows_variables(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.setenv("SHELL", shutil.which("dash"))
    monkeypatch.setenv("AIRFLOW__CORE__FERNET_KEY", "hunter2")
    (tmp_path / "client").write_text('#!/bin/sh\nprintf "%s\\n" "$1" "$2" > ~/words; exec sh -c "$3"\n')
    (tmp_path / "client").chmod(0o755)
    assert shell(through("~/client '$(echo a); b' |"), "echo [$AIRFLOW__CORE__FERNET_KEY]") == "[]"
    assert (tmp_path / "words").read_text() == "$(echo a); b\n|\n"


@pytest.mark.parametrize(
    ("command", "words"),
    [
        ("no-such-client -p hunter2", "ssh_command cannot run 'no-such-client'"),
        ("ssh 'hunter2", "has a quote that is not closed"),
        (["sh", "-c", "echo certificate expired >&2; exit 1", "hunter2"], r"code 1 \(certificate expired\)"),
    ],
)
def test_a_command_that_cannot_work_is_refused_without_being_quoted(command, words):
    with pytest.raises(InvalidJob, match=words) as raised:
        server(through(command))
    assert "hunter2" not in str(raised.value)


def test_a_host_that_does_not_answer_is_an_outage():
    with pytest.raises(ClusterUnreachable, match="Connection refused"):
        server(through(f"ssh -F none -p {free_port()} 127.0.0.1"))


def test_only_the_connection_can_name_the_command(tmp_path):
    with pytest.raises(InvalidJob, match="is not an option"):
        resolve_cluster(None, scheduler="slurm", cfg={"ssh_command": "true"})
    (tmp_path / ".torchxconfig").write_text("[slurm]\nssh_command = true\n")
    assert not transport_for(resolve_cluster(None, scheduler="slurm", folder=tmp_path)).remote


def test_settings_that_the_command_replaces_get_a_warning(caplog):
    through("true", host_key="AAAA", cmd_timeout=5)
    assert "With ssh_command, SSH does not use the connection's host_key\n" in caplog.text
