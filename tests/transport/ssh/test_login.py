"""Every way in, and every way of being kept out, against OpenSSH's server."""

import os
import shutil
import subprocess

import pytest

from airflow_torchx.exceptions import ClusterUnreachable, InvalidJob
from airflow_torchx.runtime import remote_ops
from tests.labs import run, wait_until
from tests.labs.sshd import PASSWORD, Relay

pytestmark = pytest.mark.ssh


def home(transport):
    return transport.call(remote_ops.expand, "~")


def refusal(transport):
    with pytest.raises(InvalidJob) as raised:
        home(transport)
    return str(raised.value)


def test_password(ssh, sshd):
    assert home(ssh(key_file=None, password=PASSWORD)) == str(sshd.home("bash"))


def test_private_key_pasted_on_one_line_with_its_passphrase(ssh, sshd, tmp_path):
    key = tmp_path / "key"
    shutil.copy(sshd.state / "user_key", key)
    run("ssh-keygen", "-p", "-a", "1", "-N", "open sesame", "-f", key)
    pasted = key.read_text().replace("\n", "\\n")
    assert home(ssh(key_file=None, private_key=pasted, private_key_passphrase="open sesame"))
    assert home(ssh(key_file=str(key), password="open sesame", jump_hosts=f"dash@127.0.0.1:{sshd.port}"))
    message = refusal(ssh(key_file=None, private_key=pasted))
    assert "private_key_passphrase" in message
    assert pasted[50:70] not in message


def test_agent(ssh, sshd, monkeypatch):
    address = sshd.state / "agent"
    with subprocess.Popen(["ssh-agent", "-D", "-a", address], stdout=subprocess.DEVNULL) as agent:
        try:
            wait_until(address.exists, "the agent")
            monkeypatch.setenv("SSH_AUTH_SOCK", str(address))
            run("ssh-add", sshd.state / "user_key")
            assert home(ssh(key_file=None))
            assert "took no key" in refusal(ssh(key_file=None, look_for_keys="false"))
        finally:
            agent.terminate()


def test_the_workers_ssh_config_and_known_hosts_apply(ssh, sshd, tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    (tmp_path / ".ssh").mkdir()
    shutil.copy(sshd.state / "known_hosts", tmp_path / ".ssh")
    config = f"Host localhost\n HostName 127.0.0.1\n User dash\n IdentityFile {sshd.state}/user_key\n"
    (tmp_path / ".ssh/config").write_text(config)
    assert home(ssh(host="localhost", login=None, key_file=None, known_hosts=None)) == str(sshd.home("dash"))


def test_jump_hosts_are_passed_in_order_each_with_its_own_login(ssh, sshd):
    with Relay(sshd.port) as first, Relay(sshd.port) as second:
        by_password = {"host": "127.0.0.1", "port": second.port, "login": "tcsh", "password": PASSWORD}
        by_password["key_file"] = str(sshd.state / "other_key")
        assert home(ssh(jump_hosts=[f"dash@127.0.0.1:{first.port}", by_password])) == str(sshd.home("bash"))
        assert first.sent > second.sent > 0
    accepted = [line.split()[1:4:2] for line in sshd.text("log").splitlines() if line.startswith("Accepted")]
    assert accepted[-3:] == [["publickey", "dash"], ["password", "tcsh"], ["publickey", "bash"]]


def test_a_jump_hosts_key_is_checked_and_it_never_sees_the_password(ssh, sshd):
    jump = f"dash@127.0.0.1:{sshd.port}"
    pinned = ssh(jump_hosts=jump, host_key=sshd.text("host_key.pub"), known_hosts=os.devnull)
    assert f"the host key of the jump host {jump} is unknown" in refusal(pinned)
    assert f"{jump} took no key" in refusal(ssh(jump_hosts=jump, key_file=None, password=PASSWORD))


def test_wrong_password_is_named_and_not_tried_again_at_once(ssh, sshd, monkeypatch):
    monkeypatch.setattr("airflow_torchx.transport.ssh.transport._FIRST_PAUSE", 600)
    failures = sshd.text("log").count("Failed password")
    messages = {refusal(ssh(key_file=None, password="wr0ng")) for _ in range(5)}
    assert len(messages) == 1
    assert "refused the connection's password" in (message := messages.pop())
    assert "wr0ng" not in message
    assert sshd.text("log").count("Failed password") == failures + 1


def test_wrong_and_missing_key_files(ssh, sshd):
    assert "refused the connection's key_file" in refusal(ssh(key_file=str(sshd.state / "other_key")))
    assert "key_file='/no/such/key' cannot be used" in refusal(ssh(key_file="/no/such/key"))


def test_unknown_host_key_is_refused_with_the_line_that_would_trust_it(ssh, sshd):
    logins = sshd.logins
    message = refusal(ssh(known_hosts=None, key_file=None, password=PASSWORD))
    assert "is unknown" in message
    assert run("ssh-keygen", "-lf", sshd.state / "host_key.pub").split()[1] in message
    assert sshd.logins == logins
    assert home(ssh(known_hosts=None, host_key=message.split('"')[1]))


@pytest.mark.parametrize("kind", ["ed25519", "ecdsa"])
def test_changed_host_key(ssh, tmp_path, kind):
    run("ssh-keygen", "-q", "-t", kind, "-N", "", "-f", tmp_path / "old")
    old = (tmp_path / "old.pub").read_text()
    assert "has changed" in refusal(ssh(host_key=old))
    assert "has changed" in refusal(ssh(known_hosts=f"127.0.0.1 {old}"))


def test_host_key_as_bare_base64_or_not_checked_at_all(ssh, sshd):
    assert home(ssh(known_hosts=None, host_key=sshd.text("host_key.pub").split()[1]))
    assert home(ssh(known_hosts=None, no_host_key_check="True"))
    assert "host_key is not a public key" in refusal(ssh(host_key="SHA256:abc"))
    assert "known_hosts cannot be read" in refusal(ssh(known_hosts="/no/such/file"))


@pytest.mark.parametrize(
    ("login", "profile", "add_to_path"),
    [
        ("bash", ".bash_profile", "PATH={}:$PATH; read -p 'Accept? ' answer"),
        ("dash", ".profile", "PATH={}:$PATH"),
        ("tcsh", ".login", "setenv PATH {}:$PATH"),
    ],
)
def test_noisy_profile_of_any_shell_puts_python_and_commands_on_path(ssh, sshd, login, profile, add_to_path):
    tools = sshd.home(login) / "tools"
    tools.mkdir()
    (tools / "site python!").symlink_to("/usr/bin/python3")
    (tools / "site-command").symlink_to("/bin/echo")
    noise = "echo Quota: 97%; printf 'no newline \\377'; ls /nowhere\n"
    (sshd.home(login) / profile).write_text(f"{noise}{add_to_path.format(tools)}\n")
    try:
        done = ssh(login, python="site python!").call(remote_ops.run, ["site-command", "$HOME"], "", 60, {})
        assert ssh(login, python="~/tools/site python!").call(remote_ops.expand, "~") == str(sshd.home(login))
    finally:
        (sshd.home(login) / profile).unlink()
    assert done == {"code": 0, "stdout": "$HOME\n", "stderr": ""}


def test_what_sshd_puts_on_path_outlasts_a_profile_that_resets_it(ssh, sshd):
    path = ssh().call(remote_ops.variables, {"keep": ["PATH"]})["PATH"].split(":")
    assert path.index(f"{sshd.state}/bin") < path.index("/usr/bin")


@pytest.mark.parametrize("login", ["bash", "tcsh"])
def test_missing_python(ssh, login):
    message = refusal(ssh(login, python="python2.1"))
    assert "python2.1 was not found on" in message
    assert 'cfg["python"]' in message


def test_old_python_is_named_with_its_version(ssh, sshd):
    old = sshd.state / "python3"
    pretend = "import sys; sys.version_info = (3, 6, 8); sys.version = '3.6.8'"
    old.write_text(f'#!/bin/sh\nexec python3 -c "{pretend}; $3"\n')
    old.chmod(0o755)
    assert "is Python 3.6.8" in refusal(ssh(python=str(old)))


def test_account_without_a_shell_is_quoted(ssh):
    assert "This account is currently not available" in refusal(ssh("locked"))


def test_a_host_that_does_not_answer_is_an_outage(ssh, relay):
    relay.down = True
    with pytest.raises(ClusterUnreachable, match=f"bash@127.0.0.1:{relay.port}"):
        home(ssh())
    relay.down, relay.silent = False, True
    with pytest.raises(ClusterUnreachable, match=r"no answer in 0\.2 s"):
        home(ssh(conn_timeout=0.2))


def test_once_a_login_has_worked_its_refusal_is_an_outage(ssh, sshd, relay):
    def answer():
        try:
            return home(ssh())
        except ClusterUnreachable as error:
            return str(error)

    expected = home(ssh())
    (sshd.state / "authorized_keys").write_text("")
    try:
        relay.cut()
        wait_until(lambda: "refused the connection's key_file" in answer())
    finally:
        shutil.copy(sshd.state / "user_key.pub", sshd.state / "authorized_keys")
    wait_until(lambda: answer() == expected)
