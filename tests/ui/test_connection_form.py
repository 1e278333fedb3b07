import pytest

from airflow_torchx.ui.connection_form import without_port_zero


def test_port_zero_is_left_out():
    assert without_port_zero(b'{"conn_type": "torchx", "port": 0}') == b'{"conn_type": "torchx"}'


@pytest.mark.parametrize(
    "body", [b'{"conn_type": "torchx", "port": 22}', b'{"conn_type": "ssh", "port": 0}', b"[0]", b"{", b"\xff", b""]
)
def test_any_other_request_is_left_alone(body):
    assert without_port_zero(body) == body
