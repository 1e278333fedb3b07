"""The labs' own promises, on which other tests' conclusions rest."""

from tests.labs import run


def test_slurm_commands_are_recorded_and_can_be_replaced(slurm):
    with slurm.recording() as calls, slurm.wrapped("sinfo", 'echo wrapped; "$REAL" "$@"'):
        assert run("sinfo", "-h", "-p", "main", "-o", "%D").split() == ["wrapped", "3"]
    assert calls == ["sinfo -h -p main -o %D"]


def test_only_the_cluster_sees_the_home_of_the_login(slurm_lab):
    slurm_lab.ssh("sh", "-c", "cd && srun -w n2 sh -c 'hostname > seen'")
    assert slurm_lab.outside(slurm_lab.state / "home/seen").read_text() == "n2\n"
    assert not list((slurm_lab.state / "home").iterdir())


DAG = """
    from airflow.sdk import DAG, task

    with DAG("lab"):
        @task
        def double(n):
            print("doubling", n)
            return {"n": 2 * n}

        @task
        def fail():
            raise ValueError("on purpose")

        double.expand(n=[1, 2])
        fail()
"""


def test_a_dag_run_reports_states_xcoms_logs_and_errors(dag_test):
    done = dag_test(DAG)
    assert done.state == "failed"
    assert [task.xcom["return_value"] for task in done.mapped("double")] == [{"n": 2}, {"n": 4}]
    assert "doubling 2" in done["double", 1].log
    assert "doubling 2" not in done["double", 0].log
    assert (done["fail"].error, done["fail"].error_types[0]) == ("on purpose", "ValueError")
