"""Passing faults under Airflow, known by their text or by a connection's rule."""

DAG = """
from airflow.sdk import DAG
from airflow_torchx import Recovery
from airflow_torchx.operators import TorchXOperator

PROGRAM = '''
echo >>"$TORCHX_CHECKPOINT_DIR/runs"
case $(wc -l <"$TORCHX_CHECKPOINT_DIR/runs") in
    1) echo "cp: cannot stat 'data': Stale file handle" >&2; exit 1 ;;
    *) exit 75 ;;
esac
'''

with DAG("passing"):
    TorchXOperator(
        task_id="fit",
        torchx_conn_id="site",
        entrypoint="bash",
        args=["-c", PROGRAM],
        recovery=Recovery(),
        poll_interval=0.2,
    )
"""


def test_a_passing_fault_is_resubmitted_twice_and_then_fails_with_its_hint(dag_test):
    rules = [{"exit_code": 75, "kind": "transient", "hint": "No licence was free."}]
    fit = dag_test(DAG, connections={"site": {"extra": {"scheduler": "local", "failure_rules": rules}}})["fit"]
    assert (fit.state, fit.tries) == ("failed", 1)
    assert [each["kind"] for each in fit.xcom["attempts"]] == ["transient"] * 3
    assert "Stale file handle" in fit.xcom["attempts"][0]["message"]
    assert "No licence was free." in fit.log
