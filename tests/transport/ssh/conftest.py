from dataclasses import replace

import pytest

from airflow_torchx.models.cluster import Cluster
from airflow_torchx.models.options import Options
from airflow_torchx.transport import transport_for
from tests.labs.sshd import Relay, start_sshd


@pytest.fixture(autouse=True)
def no_agent(monkeypatch):
    monkeypatch.delenv("SSH_AUTH_SOCK", raising=False)


@pytest.fixture(scope="module")
def sshd():
    with start_sshd() as lab:
        yield lab


@pytest.fixture
def relay(sshd):
    """With a port of its own, each test also has a connection of its own."""
    with Relay(sshd.port) as relay:
        yield relay


@pytest.fixture
def ssh(sshd, relay):
    """Make a transport through the relay. An extra that is None is left out."""

    def make(login="bash", password=None, python=None, host="127.0.0.1", **extra):
        usual = sshd.endpoint(login, relay.port)
        endpoint = replace(usual, host=host, password=password, extra={**usual.extra, **extra})
        return transport_for(Cluster("local", Options(python=python), endpoint))

    return make
