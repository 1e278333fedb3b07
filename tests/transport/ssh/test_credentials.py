"""The built-in client's keys, prompts and ~/.ssh/config, against OpenSSH's server where it can ask that."""

import asyncio
import shutil

import asyncssh
import pytest

from airflow_torchx.exceptions import ClusterUnreachable, InvalidJob
from airflow_torchx.models.cluster import Endpoint
from airflow_torchx.transport.ssh.login import log_in
from airflow_torchx.transport.ssh.settings import login_node
from tests.labs import free_port, run
from tests.labs.sshd import PASSWORD
from tests.transport.ssh.test_login import home, refusal

pytestmark = pytest.mark.ssh


@pytest.fixture
def dot_ssh(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    (tmp_path / ".ssh").mkdir()
    return tmp_path / ".ssh"


def encrypted(sshd, path, passphrase):
    shutil.copy(sshd.state / "user_key", path)
    run("ssh-keygen", "-p", "-a", "1", "-N", passphrase, "-f", path)
    return path


def test_user_known_hosts_file_takes_the_place_of_the_usual_one(ssh, sshd, dot_ssh):
    shutil.copy(sshd.state / "known_hosts", dot_ssh)
    shutil.copy(sshd.state / "known_hosts", dot_ssh / "of-bash-127.0.0.1")
    (dot_ssh / "config").write_text("UserKnownHostsFile ~/.ssh/absent %d/.ssh/of-%r-%h\n")
    assert home(ssh(known_hosts=None))
    assert "is not in ~/.ssh/absent" in refusal(ssh("dash", known_hosts=None))
    (dot_ssh / "config").write_text("UserKnownHostsFile none\n")
    assert "is unknown" in refusal(ssh("tcsh", known_hosts=None))


def test_a_failure_at_a_proxy_jump_names_the_jump_host(ssh, sshd, dot_ssh):
    def configure(gate):
        (dot_ssh / "config").write_text(
            f"Host localhost\n ProxyJump gate\nHost gate\n User dash\n{gate}\nHost *\n HostName 127.0.0.1\n"
        )
        return ssh(host="localhost")

    port = f"Port {sshd.port}"
    with pytest.raises(ClusterUnreachable, match="SSH to the jump host gate failed"):
        home(configure(f"Port {free_port()}"))
    assert "the host key of the jump host gate is unknown" in refusal(configure(port))
    assert "back to itself" in refusal(configure(f"{port}\nProxyJump gate"))
    shutil.copy(sshd.state / "known_hosts", dot_ssh)
    assert home(configure(f"{port}\nIdentityFile {sshd.state}/user_key")) == str(sshd.home("bash"))
    configure(port)
    assert refusal(ssh("tcsh", host="localhost")).startswith("the jump host gate took no key")


def test_a_jump_host_that_does_not_forward_is_named(ssh, sshd):
    jump = f"dash@127.0.0.1:{sshd.port}"
    # The lab's server forwards to 127.0.0.1 only under that very name.
    assert refusal(ssh(host="localhost", jump_hosts=jump)).startswith(f"the jump host {jump} does not forward")


def test_a_pasted_key_logs_in_with_its_certificate(ssh, sshd):
    run("ssh-keygen", "-s", sshd.state / "authority", "-I", "test", "-n", "bash", sshd.state / "other_key.pub")
    certificate = sshd.text("other_key-cert.pub")
    (sshd.state / "other_key-cert.pub").unlink()
    pasted = {"key_file": None, "private_key": sshd.text("other_key")}
    assert "refused the connection's private_key" in refusal(ssh(**pasted))
    assert home(ssh(**pasted, certificate=certificate))
    another = ssh(key_file=None, private_key=sshd.text("user_key"), certificate=certificate)
    assert "certificate cannot be used" in refusal(another)


def test_the_password_opens_key_files_as_in_airflow_whatever_the_pasted_keys_passphrase(ssh, sshd, dot_ssh):
    key = encrypted(sshd, dot_ssh / "id_ed25519", "of the file")
    assert home(ssh(key_file=str(key), password="of the file", private_key_passphrase="of another key"))
    assert home(ssh(key_file=None, password="of the file"))
    assert home(ssh(key_file=None, password=PASSWORD, private_key_passphrase="of another key"))


@pytest.mark.parametrize("zero", [0, "0"])
def test_a_cmd_timeout_of_zero_is_no_limit(ssh, zero):
    assert login_node(Endpoint("login", extra={"cmd_timeout": zero})).cmd_timeout is None
    assert home(ssh(cmd_timeout=zero, keepalive_interval=zero))


@pytest.mark.parametrize(
    ("prompts", "sent", "outcome"),
    [
        (["Password: "], [("Password: ", PASSWORD)], "in"),
        (["(ada@code.example) Password: "], [("(ada@code.example) Password: ", PASSWORD)], "in"),
        (["Mot de passe : "], [("Mot de passe : ", PASSWORD)], "in"),
        (["Passcode: "], [], "asks for a one-time code ('Passcode:')"),
        (["Response: "], [], "asks for something other than a password ('Response:')"),
        (["Password: ", "SecurID: "], [("Password: ", PASSWORD)], "other than a password ('SecurID:')"),
        (["Enter your one-time code\nPassword: "], [], "asks for a one-time code"),
        (["This site has two-factor logins\nPassword: "], [("Password: ", PASSWORD)], "in"),
        (["One-time password (OATH) for `ada': "], [], "ssh_command"),
        (["Password: ", "Passcode or option (1-3): "], [("Password: ", PASSWORD)], "ssh_command"),
        (["Password: ", "New password: "], [("Password: ", PASSWORD)], "refused the connection's password"),
    ],
)
def test_the_password_goes_to_no_prompt_for_a_code(prompts, sent, outcome, dot_ssh):
    """OpenSSH's server takes its prompts from a site's PAM modules, so another server asks them here."""
    received, waiting = [], list(prompts)

    class Server(asyncssh.SSHServer):
        def kbdint_auth_supported(self):
            return True

        password_auth_supported = kbdint_auth_supported

        def get_kbdint_challenge(self, *_):
            if not waiting:
                return True
            instructions, _, waiting[0] = waiting[0].rpartition("\n")
            return "", instructions, "", [(waiting[0], False)]

        def validate_kbdint_response(self, _, responses):
            received.append((waiting.pop(0), *responses))
            return self.get_kbdint_challenge()

        def validate_password(self, _, password):
            received.append(("the password method", password))
            return True

    async def attempt():
        keys = [asyncssh.generate_private_key("ssh-ed25519")]
        async with asyncssh.listen("127.0.0.1", 0, server_factory=Server, server_host_keys=keys) as server:
            extra = {"no_host_key_check": True}
            try:
                (hop,) = await log_in(
                    login_node(Endpoint("127.0.0.1", server.get_port(), "ada", None, PASSWORD, extra))
                )
            except InvalidJob as error:
                return str(error)
            hop.close()
            return "in"

    result = asyncio.run(attempt())
    assert result == "in" if outcome == "in" else outcome in result
    assert received == sent
