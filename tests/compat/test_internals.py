"""Airflow's internals are used in `_compat` alone, and are as that package expects.

What needs a running task is in test_task.py, and what needs the services is in test_deployment.py.
"""

import ast
import inspect
import os
import re
import signal
from importlib import import_module
from pathlib import Path
from types import SimpleNamespace

import pytest
from airflow.sdk import DAG, BaseOperator
from airflow.sdk.exceptions import TaskDeferralError
from airflow.sdk.log import mask_secret

import airflow_torchx
from airflow_torchx._compat import process, secrets, task
from airflow_torchx._compat.operator import ResolveMixin, SelfRenderingOperator

PACKAGE = Path(airflow_torchx.__file__).parent
PUBLIC = {
    "airflow.sdk",
    "airflow.sdk.exceptions",
    "airflow.sdk.log",
    "airflow.sdk.observability",
    "airflow.sdk.types",
    "airflow.triggers.base",
    "airflow.plugins_manager",
    "airflow.cli.cli_config",
}
PRIVATE_NAMES = re.compile(r"_AIRFLOW_PROCESS_CONTEXT|SUPERVISOR_COMMS|_do_render_template_fields|_set_xcomargs")


def test_no_other_module_uses_airflows_internals():
    found = []
    for path in PACKAGE.rglob("*.py"):
        if path.parent.name != "_compat":
            nodes = list(ast.walk(ast.parse(source := path.read_text())))
            modules = {node.module or "" for node in nodes if isinstance(node, ast.ImportFrom)}
            modules |= {alias.name for node in nodes if isinstance(node, ast.Import) for alias in node.names}
            internal = [name for name in modules - PUBLIC if name.partition(".")[0] == "airflow"]
            found += [f"{path.relative_to(PACKAGE)}: {name}" for name in (*internal, *PRIVATE_NAMES.findall(source))]
    assert found == []


@pytest.mark.parametrize("name", sorted(path.stem for path in PACKAGE.glob("_compat/[a-z]*.py")))
def test_airflow_has_all_that_a_module_imports(name):
    assert import_module(f"airflow_torchx._compat.{name}")


@pytest.mark.parametrize(
    "name", ["_do_render_template_fields", "_set_xcomargs_dependencies", "_set_xcomargs_dependency"]
)
def test_the_private_methods_that_we_override_have_the_same_parameters(name):
    ours, airflows = (inspect.signature(getattr(each, name)) for each in (SelfRenderingOperator, BaseOperator))
    assert list(ours.parameters) == list(airflows.parameters)


@pytest.mark.filterwarnings("error:.*never mapped")
def test_airflow_leaves_rendering_and_dependencies_to_our_operator():
    class Boxed(SelfRenderingOperator):
        template_fields = ("box",)

        def __init__(self, box, other=None, **kwargs):
            super().__init__(**kwargs)
            self.box = box

        @staticmethod
        def _references(value):
            return [first.output] if "boxed" in repr(value) else []

        def _render_fields(self, parent, names, context, jinja_env, resolved):
            parent.box = list(names)

    with DAG("internals"):
        first = BaseOperator(task_id="first")
        plain = Boxed(task_id="plain", box="boxed")
        mapped = Boxed.partial(task_id="mapped", box="boxed").expand(other=[1])
    assert isinstance(first.output, ResolveMixin)
    assert plain.upstream_task_ids == mapped.upstream_task_ids == {"first"}
    plain.render_template_fields({})
    assert plain.box == ["box"]


def test_a_task_whose_trigger_failed_resumes_with_the_method_that_we_expect():
    with pytest.raises(TaskDeferralError):
        BaseOperator(task_id="any").resume_execution(task.TRIGGER_FAILED, {"error": "it raised"}, {})


def test_airflows_handler_for_execution_timeout_is_recognised():
    from airflow.sdk.execution_time.timeout import timeout

    before, timer = signal.getsignal(signal.SIGALRM), signal.getitimer(signal.ITIMER_REAL)
    try:
        with timeout(3600):
            assert task.is_timeout_handler(signal.getsignal(signal.SIGALRM))
    finally:
        signal.signal(signal.SIGALRM, before)
        signal.setitimer(signal.ITIMER_REAL, *timer)
    assert not task.is_timeout_handler(before)


def test_the_masker_tells_what_it_masks():
    mask_secret("the-internals-secret")
    assert secrets.masked_parts("a the-internals-secret b") == ["the-internals-secret"]
    assert [secrets.is_sensitive_name(name) for name in ("HF_TOKEN", "MAX_TOKENS", "LR")] == [True, False, False]
    assert secrets.shortest_masked() == 5


def test_airflows_fernet_key_encrypts(monkeypatch):
    monkeypatch.setenv("AIRFLOW__CORE__FERNET_KEY", "A" * 43 + "=")
    monkeypatch.setattr(secrets, "get_fernet", secrets.get_fernet.__wrapped__)
    token = secrets.encrypt("plain text")
    assert "plain text" not in token
    assert secrets.decrypt(token) == "plain text"


def test_a_trys_log_is_named_by_airflows_template():
    ti = SimpleNamespace(dag_id="d", run_id="r", task_id="t", map_index=2, try_number=3)
    assert task.log_path(ti).match("dag_id=d/run_id=r/task_id=t/map_index=2/attempt=3.log")


def test_a_command_that_acts_as_a_service_looks_connections_up_in_the_database(monkeypatch):
    from airflow.sdk.execution_time.supervisor import ensure_secrets_backend_loaded

    monkeypatch.setattr(os, "environ", dict(os.environ))
    assert not process.started_by_airflow()
    process.act_as_service()
    assert process.started_by_airflow()
    assert "MetastoreBackend" in [type(backend).__name__ for backend in ensure_secrets_backend_loaded()]
