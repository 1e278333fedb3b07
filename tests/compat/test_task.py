"""What `_compat` learns of a running task, in real Airflow."""

import pytest

DAG = """
from airflow.sdk import DAG, get_current_context, task

from airflow_torchx._compat import process, xcom
from airflow_torchx._compat import task as compat


@task
def look(number):
    context = get_current_context()
    ti = context["ti"]
    xcom.push(ti, "kept", {"number": number})
    xcom.push(ti, "deleted", 1)
    xcom.delete(ti, "deleted")
    return {
        "state": compat.state_of(ti),
        "xcoms": [xcom.pull(ti, "kept"), xcom.pull(ti, "deleted")],
        "variable": compat.context_variables(context)["AIRFLOW_CTX_TASK_ID"],
        "loop": compat.loop_index(context),
        "in_airflow": process.started_by_airflow(),
    }


with DAG("internals"):
    look.expand(number=[10, 11])
"""


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("state", "running"),
        ("xcoms", [{"number": 11}, None]),
        ("variable", "look"),
        ("loop", None),
        ("in_airflow", True),
    ],
)
def test_a_mapped_task_learns_its_own(seen, name, value):
    assert seen[name] == value


@pytest.fixture(scope="module")
def seen(dag_test):
    looked = dag_test(DAG)["look", 1]
    assert looked.state == "success", looked.error
    return looked.xcom["return_value"]
