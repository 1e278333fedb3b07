"""The manual's samples run, its links lead somewhere, and it names all that the code offers."""

import dataclasses
import inspect
import re
import shutil
from importlib import import_module
from pathlib import Path

import pytest

ROOT = Path(__file__).parent.parent
PAGES = {path.name: path for path in (ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md")))}
LINKING_PAGES = {**PAGES, **{name: ROOT / name for name in ("CHANGELOG.md", "CONTRIBUTING.md")}}
TESTED_ELSEWHERE = {"pipelines.md"}
# What a sample may leave unsaid.
PREAMBLE = """
import pendulum
from airflow.sdk import DAG, task
from airflow_torchx import Recovery
from airflow_torchx.launchers import *
from airflow_torchx.operators import *
"""


def samples(page):
    return re.findall(r"^```python\n(.*?)^```", PAGES[page].read_text(), re.MULTILINE | re.DOTALL)


def unnamed(names, *pages):
    quoted = " ".join(span for page in pages for span in re.findall(r"`([^`\n]+)`", PAGES[page].read_text()))
    return sorted(name for name in names if not re.search(rf"(?<![\w]){re.escape(name)}(?![\w])", quoted))


def parameters(function):
    return set(inspect.signature(function).parameters) - {"self", "kwargs"}


@pytest.mark.parametrize("page", [page for page in PAGES if samples(page) and page not in TESTED_ELSEWHERE])
def test_a_pages_samples_run(page):
    names = {}
    exec(PREAMBLE, names)
    for number, sample in enumerate(samples(page)):
        with names["DAG"](f"sample_{number}") as dag:
            exec(compile(sample, f"{page}, sample {number}", "exec"), names)
        dag.check_cycle()


@pytest.mark.parametrize(
    ("page", "task", "words"), [("README.md", "train", "[worker/1]"), ("getting-started.md", "show", "said 42")]
)
def test_a_pages_first_dag_succeeds(dag_test, tmp_path, page, task, words):
    shutil.copytree(ROOT / "dags_examples/trainer", tmp_path / "trainer")
    (tmp_path / "sample.py").write_text(samples(page)[0])
    run = dag_test(tmp_path / "sample.py")
    assert run.state == "success"
    assert words in run[task].log


@pytest.mark.parametrize("page", LINKING_PAGES)
def test_links_lead_somewhere(page):
    for target, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", LINKING_PAGES[page].read_text()):
        path = LINKING_PAGES[page].parent / target if target else LINKING_PAGES[page]
        assert path.exists()
        if anchor:
            headings = re.findall(r"^#+ (.*)", path.read_text(), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings]


def test_the_reference_has_every_public_name_argument_key_and_variable():
    from airflow_torchx.client.job import Job
    from airflow_torchx.hooks import TorchXHook
    from airflow_torchx.operators import TorchXOperator, TorchXSensor
    from airflow_torchx.task.job_manager import no_outputs

    modules = ("", ".operators", ".sensors", ".hooks", ".launchers")
    names = {name for module in modules for name in import_module(f"airflow_torchx{module}").__all__}
    names |= {name for name, _ in inspect.getmembers(import_module("airflow_torchx.exceptions"), inspect.isclass)}
    for function in TorchXOperator.__init__, TorchXSensor.__init__, TorchXHook.__init__, Job.logs:
        names |= parameters(function)
    names |= {name for kind in (TorchXHook, Job) for name, member in vars(kind).items() if inspect.isfunction(member)}
    names |= {
        *no_outputs(),
        *re.findall(r'"(TORCHX_\w+)"', (ROOT / "airflow_torchx/runtime/replica/launch.py").read_text()),
    }
    assert unnamed({name for name in names if not name.startswith("_")}, "reference.md") == []


def test_the_reference_has_no_argument_that_the_operator_lacks():
    from airflow_torchx.operators import TorchXOperator

    section = PAGES["reference.md"].read_text().split("## TorchXOperator")[1].split("\n## ")[0]
    listed = {name for cell in re.findall(r"^\| (`.*?) \|", section, re.MULTILINE) for name in re.findall(r"\w+", cell)}
    assert listed == parameters(TorchXOperator.__init__)


@pytest.mark.parametrize("scheduler", ["local", "slurm", "lsf", "ray"])
def test_every_cfg_key_is_documented(scheduler):
    from airflow_torchx.backends import scheduler_client_type

    assert (
        unnamed(
            scheduler_client_type(scheduler).options_type.model_fields, "jobs.md", "containers.md", f"{scheduler}.md"
        )
        == []
    )


def test_every_field_of_recovery_and_the_launchers_is_documented():
    from airflow_torchx import Recovery, launchers

    kinds = [getattr(launchers, name) for name in launchers.__all__]
    fields = {field.name for kind in kinds if dataclasses.is_dataclass(kind) for field in dataclasses.fields(kind)}
    assert unnamed(fields, "launchers.md") == []
    assert unnamed([field.name for field in dataclasses.fields(Recovery)], "recovery.md") == []
