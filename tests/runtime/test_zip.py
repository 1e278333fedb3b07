"""The zip that travels with a job."""

import json
import sys
import zipfile
from pathlib import Path

import pytest

from airflow_torchx.transport.runtime_zip import runtime
from tests.labs import run

PROBE = """
import json, sys

def main(arguments):
    compiled = []
    sys.addaudithook(lambda event, details: event == "compile" and compiled.append(details[1]))
    from airflow_torchx.runtime import record
    print(json.dumps([record.__file__, compiled]))
"""


@pytest.fixture
def packed(tmp_path):
    path = tmp_path / "runtime.pyz"
    path.write_bytes(runtime().data)
    with zipfile.ZipFile(path, "a") as archive:
        archive.writestr("probe.py", PROBE)
    return path


def compiles(python, packed):
    """How often a new process compiles a module that it imports."""
    file, compiled = json.loads(run(python, "-IS", packed, "probe"))
    assert file == f"{packed}/airflow_torchx/runtime/record.py"
    return compiled.count(file)


def test_a_module_is_compiled_once_and_knows_its_file(node_python, packed):
    assert compiles(node_python, packed) == 1


def test_later_processes_use_the_bytecode_and_mend_it_if_it_was_cut_short(packed):
    assert [compiles(sys.executable, packed) for _ in range(2)] == [1, 0]
    for path in Path(f"{packed}.cache").iterdir():
        path.write_bytes(path.read_bytes()[:20])
    assert [compiles(sys.executable, packed) for _ in range(2)] == [1, 0]


def test_it_runs_where_no_bytecode_can_be_kept(packed):
    Path(f"{packed}.cache").touch()
    assert [compiles(sys.executable, packed) for _ in range(2)] == [1, 1]
