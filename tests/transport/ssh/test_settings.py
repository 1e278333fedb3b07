import pytest

from airflow_torchx.exceptions import InvalidJob
from airflow_torchx.models.cluster import Endpoint
from airflow_torchx.transport.ssh.settings import login_node


@pytest.mark.parametrize(
    ("typed", "read"),
    [
        ("Login1", ("Login1", None, None)),
        (" ssh://ada@login.example:2222", ("login.example", 2222, "ada")),
        ("ada@corp@node2:22", ("node2", 22, "ada@corp")),
        ("::1", ("::1", None, None)),
        ("[::1]:2222", ("::1", 2222, None)),
    ],
)
def test_host_as_people_type_it(typed, read):
    host = login_node(Endpoint(typed))
    assert (host.name, host.port, host.login) == read


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"host": "https://login.example/"}, "is not a host"),
        ({"host": "login one"}, "is not a host"),
        ({"host": "ada:hunter2@login"}, "holds a password"),
        ({"port": 70000}, "is not a port"),
        ({"extra": {"conn_timeout": "soon"}}, "conn_timeout='soon'"),
        ({"extra": {"no_host_key_check": "perhaps"}}, "no_host_key_check='perhaps'"),
        ({"extra": {"no_host_key_check": True, "host_key": "AAAA"}}, "remove one"),
        ({"extra": {"jump_hosts": [{"port": 22}]}}, "is not a host"),
        ({"extra": {"jump_hosts": 5}}, "is not a host"),
    ],
)
def test_bad_settings_are_refused(fields, message):
    with pytest.raises(InvalidJob, match=message) as raised:
        login_node(Endpoint(**{"host": "login", **fields}))
    assert "hunter2" not in str(raised.value)


def test_a_misspelt_extra_gets_a_suggestion(caplog):
    assert login_node(Endpoint("login", extra={"keyfile": "/key"})).key_file is None
    assert "did you mean 'key_file'" in caplog.text


def test_no_secret_is_in_a_hosts_text():
    host = login_node(Endpoint("login", password="hunter2", extra={"private_key": "hunter3", "jump_hosts": "a, b"}))
    assert "hunter" not in f"{host} {host!r}"
    assert (host.via.name, host.via.via.name) == ("b", "a")
