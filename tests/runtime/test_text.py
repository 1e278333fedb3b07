"""Macros, redaction and results: what becomes of a job's text."""

import json
import os

import pytest
from hypothesis import given
from hypothesis import strategies as st

from airflow_torchx.runtime import macros
from airflow_torchx.runtime.replica import result
from airflow_torchx.runtime.text import Redactor, readable

VALUES = {"app_id": "APP", "replica_id": "3"}


@given(st.lists(st.sampled_from(["$", "$$", "{", "}", "app_id", "${app_id}", "${HOME}", "${torchx_files}", " "])))
def test_escaped_text_loses_nothing_but_its_macros(parts):
    text = "".join(parts)
    assert macros.expand(macros.escape(text), VALUES) == text.replace("${app_id}", "APP")


def test_torchx_notation_keeps_its_rule_for_dollars():
    assert macros.expand("$${${app_id}:=x} $app_id $HOME", VALUES) == "${APP:=x} $app_id $HOME"


@given(
    st.lists(st.text("ab\n", min_size=2, max_size=5), min_size=1, max_size=3), st.lists(st.text("abc\n", min_size=1))
)
def test_no_secret_survives_however_the_stream_is_cut(secrets, chunks):
    redactor = Redactor(secrets)
    shown = b"".join(redactor.feed(chunk.encode()) for chunk in [*chunks, ""]).decode()
    assert not any(secret in shown for secret in secrets)
    assert shown.count("c") == "".join(chunks).count("c")


def test_a_secret_is_masked_as_json_and_repr_spell_it():
    secret = 'pä"ss\nword'
    assert Redactor([secret]).text(f"{json.dumps(secret)} {secret!r}") == "\"***\" '***'"


@given(st.binary())
def test_any_bytes_become_text_that_postgresql_takes(data):
    assert b"\0" not in readable(data).encode()


@pytest.fixture
def read(tmp_path):
    def read(data):
        (tmp_path / "result").write_bytes(data)
        return result.read(str(tmp_path / "result"), Redactor(["hunter2"]).text)

    return read


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-be"])
def test_a_result_is_read_as_editors_save_it(read, encoding):
    assert read('{\r\n "naïve": 1.10\r\n}\r\n'.encode(encoding))["value"] == {"naïve": 1.1}


def test_a_result_holds_nothing_that_breaks_xcom_or_is_secret(read):
    found = read(rb'{"loss": NaN, "big": 1e999, "text": "\u0000\ud800 hunter2"}')
    assert found["value"] == {"loss": None, "big": None, "text": "\ufffd\ufffd ***"}
    assert ["NaN" in notice for notice in found["notices"]] == [True]


def test_an_integer_that_airflow_cannot_pack_keeps_its_digits(read):
    found = read(str([2**64 - 1, -(2**63), 2**127]).encode())
    assert found["value"] == [2**64 - 1, -(2**63), str(2**127)]
    assert "64 bits" in found["notices"][0]


@pytest.mark.parametrize(
    ("data", "problem"),
    [
        (b"", "is not JSON"),
        (b"{'a': 1}", "is not JSON"),
        (b"\xff\x00\x01", "is not JSON"),
        (b"[" * 100 + b"]" * 100, "deeper than 64"),
        (b"[" * 500_000, "deeper than 64"),
        (b'{"a": {"__classname__": "x"}}', "__classname__"),
        (b'{"__type": "dict", "__var": 1}', "__var"),
        (b'"' + b"x" * 5_000_000 + b'"', "5,000,002 bytes, over the limit of 1 MiB"),
    ],
    ids=range(8),
)
def test_a_result_that_cannot_be_pushed_says_why(read, data, problem):
    assert problem in read(data)["problem"]


def test_a_pipe_in_the_results_place_is_not_waited_for(tmp_path):
    os.mkfifo(tmp_path / "result")
    assert "not a plain file" in result.read(str(tmp_path / "result"), str)["problem"]
