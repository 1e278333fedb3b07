"""The released version submits a job and defers, and this version's triggerer and worker carry on."""

import pytest

from tests.labs import ROOT, run

pytestmark = [pytest.mark.services, pytest.mark.slurm, pytest.mark.slow]

RELEASE = "4536335"
#: Each worker reads the DAG file anew. Until the job has started, this one gives it the released package.
DAG = """
import sys
from pathlib import Path

if not Path("FOLDER/marks").read_text():
    sys.path.insert(0, "FOLDER")
    for name in [name for name in sys.modules if name.partition(".")[0] == "airflow_torchx"]:
        del sys.modules[name]

import airflow_torchx
from airflow.sdk import DAG
from airflow_torchx.operators import TorchXOperator


class Telling(TorchXOperator):
    def pre_execute(self, context):
        self.log.info("The provider is in %s.", Path(airflow_torchx.__file__).parents[1])


with DAG("NAME_deferred"):
    Telling(
        task_id="job", torchx_conn_id="slurm", name="NAME", entrypoint="{{ dag_run.conf.job }}", args=["FOLDER"],
        deferrable=True, poll_interval=2,
    )
"""


def defer_with_the_release(scene):
    run("git", "archive", "--output", scene.folder / "release.tar", RELEASE, "airflow_torchx", cwd=ROOT)
    run("tar", "xf", "release.tar", cwd=scene.folder)
    scene.airflow.add_dags(scene.name, DAG.replace("FOLDER", str(scene.folder)).replace("NAME", scene.name))
    scene.start(scene.name, "deferred")
    assert f"The provider is in {scene.folder}." in scene.task.log()


def test_a_task_that_the_release_deferred_is_finished(scene):
    defer_with_the_release(scene)
    scene.print_up_to(50)
    scene.exit()
    assert scene.outcome() == "success"
    assert f"The provider is in {ROOT}." in scene.task.log()
    assert (scene.task.xcom("result"), len(scene.runs), scene.shown()) == ("done", 1, [*range(1, 51)])


def test_a_task_that_the_release_deferred_has_its_job_cancelled(scene):
    defer_with_the_release(scene)
    scene.task.mark("failed")
    scene.wait_until_cancelled()
