"""Secrets as programs really print them, and the text around them that must stay."""

import base64
import json
import random
import subprocess
import textwrap
from urllib.parse import quote, urlencode

import pytest
from hypothesis import given
from hypothesis import strategies as st

from airflow_torchx.hooks import TorchXHook
from airflow_torchx.runtime.replica import result
from airflow_torchx.runtime.text import Redactor

LINES = textwrap.wrap(base64.b64encode(random.Random(0).randbytes(1210)).decode(), 64)
KEY = "\n".join(["-----BEGIN PRIVATE KEY-----", *LINES, "-----END PRIVATE KEY-----", ""])
ACCOUNT = json.dumps({"type": "service_account", "project_id": "vision-42", "private_key": KEY}, indent=2)
ODD = "pä'ss w/rd+1"


@pytest.mark.parametrize(
    ("secret", "printed", "shown"),
    [
        ("hunter2\n", "token=hunter2;", "token=***;"),
        (" hunter2\r\n", "hunter2\nnext", "***\nnext"),
        (KEY, KEY, "***\n"),
        (KEY, f"bad line {LINES[3]}!", "bad line ***!"),
        (KEY, LINES[-1], "***"),
        (KEY, " ".join(LINES[:2]), "*** ***"),
        (KEY.replace("\n", "\r\n"), LINES[0], "***"),
        (ACCOUNT, KEY, "***\n"),
        (ACCOUNT, LINES[1], "***"),
        ("postgresql://ada:s3cr%40tly@db/runs", "password s3cr@tly refused", "password *** refused"),
        ("[default]\naws_secret_access_key = wJalrXUtnFEMI/K7\n", "key wJalrXUtnFEMI/K7", "key ***"),
        ("Bearer abc123def456", "token abc123def456", "token ***"),
        (ODD, urlencode({"key": ODD}), "key=***"),
        (ODD, quote(ODD), "***"),
        (ODD, repr(ODD.encode()), 'b"***"'),
        ('pä"ss', json.dumps('pä"ss', ensure_ascii=False), '"***"'),
        ("ada:hunter2", base64.b64encode(b"ada:hunter2").decode(), "***"),
        ("00731942", "731942", "***"),
    ],
    ids=range(18),
)
def test_a_secret_is_masked_however_it_is_printed(secret, printed, shown):
    assert Redactor([secret]).text(printed) == shown


def test_a_secret_is_masked_in_a_trace_of_bash():
    trace = subprocess.run(["bash", "-xc", ': "$0"', "it's secret"], capture_output=True, text=True).stderr
    assert Redactor(["it's secret"]).text(trace) == "+ : '***'\n"


@pytest.mark.parametrize(
    ("secret", "printed"),
    [
        (KEY, "expected -----BEGIN PRIVATE KEY----- at the start"),
        (ACCOUNT, 'project vision-42 has a service_account {\n"a": 1\n}'),
        ("postgresql://postgres:postgres@db/runs", "connecting to postgres at db"),
        ("apiVersion: v1\nclusters:\n[default]\nkey: true\n", "apiVersion: v1 clusters: [default] true"),
        ("1\n", "step 1 of 10"),
        ("0001", "step 1 of 10"),
    ],
    ids=range(6),
)
def test_short_and_common_parts_of_a_secret_are_left_alone(secret, printed):
    assert Redactor([secret]).text(printed) == printed


@given(st.lists(st.sampled_from([KEY, *LINES[:3], "step 1\n", " "])), st.integers(1, 200))
def test_a_stream_is_masked_the_same_however_it_is_cut(parts, size):
    data, redactor = "".join(parts).encode(), Redactor([KEY])
    shown = b"".join(redactor.feed(data[start : start + size]) for start in range(0, len(data) + size, size))
    assert shown.decode() == Redactor([KEY]).text(data.decode())


def test_a_number_in_the_result_is_masked_only_if_it_is_the_secret(tmp_path):
    (tmp_path / "result").write_text(json.dumps([731942, 731942.0, 0.731942, 1, 1.0, True, 731942 * 10**20]))
    found = result.read(str(tmp_path / "result"), Redactor(["731942\n", "1", "True"]).text)
    assert found["value"] == ["***", "***", 0.731942, 1, 1.0, True, "***" + "0" * 20]
    assert "is a secret" in found["notices"][0]


def test_a_job_leaks_no_secret_to_its_log_or_its_result():
    script = 'echo $TOKEN; echo "$KEY" | sed -n 3p; echo "{\\"pin\\": $PIN}" > "$TORCHX_RESULT_FILE"'
    secrets = {"TOKEN": "hunter2\n", "KEY": KEY, "PIN": "731942"}
    job = TorchXHook(scheduler="local").submit(entrypoint="bash", args=["-c", script], secret_env=secrets)
    assert job.wait(120).result == {"pin": "***"}
    assert list(job.logs()) == ["***", "***"]


@pytest.mark.parametrize("length", [38, 39, 40, 64])
def test_a_long_secret_is_masked_at_every_offset(length):
    secret = LINES[0][:length]
    redactor = Redactor([secret])
    assert all(redactor.text("." * offset + secret) == "." * offset + "***" for offset in range(70))
