"""The zip that travels with a job."""

import json
import zipfile

from airflow_torchx.transport.runtime import runtime
from tests.labs import run

PROBE = """
import json, sys

def main(arguments):
    compiled = []
    sys.addaudithook(lambda event, details: event == "compile" and compiled.append(details[1]))
    from airflow_torchx.node import record
    print(json.dumps([record.__file__, compiled]))
"""


def test_a_module_is_compiled_once_and_knows_its_file(node_python, tmp_path):
    path = tmp_path / "runtime.pyz"
    path.write_bytes(runtime().data)
    with zipfile.ZipFile(path, "a") as archive:
        archive.writestr("probe.py", PROBE)
    file, compiled = json.loads(run(node_python, "-IS", str(path), "probe"))
    assert file == f"{path}/airflow_torchx/node/record.py"
    assert compiled.count(file) == 1
