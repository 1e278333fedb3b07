"""Arguments of ``@task.torchx`` that look like a job's variables, which the rendered fields hide."""

DAG = """
from airflow.sdk import DAG, task

with DAG("arguments"):
    @task.torchx
    def echo(*args, **kwargs):
        return [args, kwargs.get("config")]

    echo({"env": {"MODE": "pro" + "duction"}}, "--env", "{{ dag.dag_id }}", config={"env": "prod"})
"""


def test_an_argument_that_holds_env_is_passed_on(dag_test):
    task = dag_test(DAG)["echo"]
    assert task.xcom["return_value"] == [[{"env": {"MODE": "production"}}, "--env", "arguments"], {"env": "prod"}]
    assert "production" not in str(task.rendered)
