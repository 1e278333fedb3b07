"""The examples of docs/pipelines.md are one DAG, and it runs."""

import re

from tests.labs import ROOT

PROGRAM = """
    import json, os, sys

    with open(os.environ["TORCHX_RESULT_FILE"], "w") as file:
        json.dump({"args": sys.argv[1:], "rates": [0.1, 0.2], "accuracy": 0.75}, file)
"""


def test_the_page_runs(dag_test):
    source = "\n".join(re.findall(r"```python\n(.*?)```", (ROOT / "docs/pipelines.md").read_text(), re.DOTALL))
    files = {f"trainer/{name}": PROGRAM for name in re.findall(r"\w+\.py", source)}
    run = dag_test(source, files=files, connections={"huggingface": {"conn_type": "generic", "password": "hf_abcdef"}})
    assert {task.state for task in run.tasks} == {"success"}
    assert run["publish"].xcom["result"]["args"] == run["announce"].xcom["result"]["args"] == ["0.75"]
    folders = [task.xcom["checkpoint_dir"] for task in run.mapped("sweep")]
    assert [task.xcom["result"]["args"][1] for task in run.mapped("evaluate")] == folders
    assert len(folders) == 2
