"""Templates, dependencies and rendered fields, on operators that are not run."""

import json
from dataclasses import dataclass
from pathlib import Path

import pytest
from airflow.sdk import DAG, literal, task
from airflow.sdk.execution_time.task_runner import _serialize_rendered_fields
from airflow.serialization.serialized_objects import DagSerialization
from hypothesis import given
from hypothesis import strategies as st
from torchx.specs import AppDef, BindMount, Role

from airflow_torchx import Recovery
from airflow_torchx.exceptions import InvalidJob
from airflow_torchx.launchers import Torchrun
from airflow_torchx.operators import TorchXOperator

CONTEXT = {"word": "W", "version": "1.10", "items": [1, "a"], "pairs": {"KEY": "hidden"}}


def render(native=False, **arguments):
    with DAG("dag", render_template_as_native_obj=native):
        operator = TorchXOperator(task_id="job", **arguments)
    operator.render_template_fields(dict(CONTEXT))
    return operator


def app(*args, **env):
    return AppDef("app", [Role("main", "", entrypoint="run", args=list(args), env=env)])


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("{{ word }}\n", "W\n"),
        ("a\r\n{{ word }}\rb\n\r\n", "a\r\nW\rb\n\r\n"),
        ("{% if word\r\n%}yes{% endif %}", "yes"),
        ("a \r\n{%- if word -%}\r\n b{% endif %}", "ab"),
        ("${#A[@]} {{ word }} ${replica_id}", "${#A[@]} W ${replica_id}"),
        ("{# not a comment without a tag #}", "{# not a comment without a tag #}"),
        ("run.sh", "run.sh"),
        (literal("{{ word }}"), "{{ word }}"),
        (Path("/data/{{ word }}"), "/data/W"),
    ],
)
def test_only_templates_change(text, expected):
    assert render(args=[text]).args == [expected]


@given(st.text(st.sampled_from("a \t\r\n$#}%\"'\\é"), max_size=12))
def test_the_text_around_a_template_is_kept(text):
    assert render(args=[text + "{{ word }}" + text]).args == [f"{text}W{text}"]


def test_native_mode_hands_over_objects_and_does_not_guess_at_text():
    operator = render(native=True, args="{{ items }}", name="{{ version }}")
    assert (operator.args, operator.name) == ([1, "a"], "1.10")


def test_launchers_mounts_and_frozen_objects_are_rendered_as_copies():
    @dataclass(frozen=True)
    class Frozen:
        text: str

    launcher, mount = Torchrun(nproc_per_node="{{ items[0] }}"), BindMount("/{{ word }}", "/in")
    operator = render(launcher=launcher, mounts=[mount], args=[Frozen("{{ word }}")])
    assert (operator.launcher.nproc_per_node, operator.mounts[0].src_path, operator.args) == ("1", "/W", [Frozen("W")])
    assert (launcher.nproc_per_node, mount.src_path) == ("{{ items[0] }}", "/{{ word }}")


@pytest.mark.parametrize("native", [False, True])
def test_an_undefined_name_is_refused_with_its_field(native):
    with pytest.raises(InvalidJob, match=r"args holds a template .*'typo' is undefined"):
        render(native, args=["{{ typo }}"])


def test_an_app_that_holds_itself_is_refused():
    looped = app()
    looped.roles[0].metadata["app"] = looped
    with pytest.raises(InvalidJob, match="app is nested deeper than 64 levels"):
        render(app=looped)


@pytest.mark.parametrize(
    "arguments",
    [
        {"env": {"KEY": "hidden"}},
        {"env": "{{ pairs }}"},
        {"secret_env": {"KEY": "hid"}, "env": {"LONG": "hidden" * 2000}},
        {"app": app(KEY="hidden")},
        {"app": {"roles": [{"env": {"KEY": "hidden"}}]}},
        {"component_args": ["--env", "KEY=hidden", "--env=KEY=hidden"]},
        {"component_args": {"env": {"KEY": "hidden"}}},
    ],
)
def test_no_env_value_is_in_the_rendered_fields(arguments):
    assert "hid" not in json.dumps(_serialize_rendered_fields(render(**arguments)))


def test_a_subclass_can_still_use_the_rendered_env_as_a_dict():
    operator = render(env={"A": "{{ word }}"})
    operator.env["B"] = "b"
    assert operator._job_params({}).env == {"A": "W", "B": "b"}


def test_xcoms_at_any_depth_set_dependencies_and_the_dag_serializes():
    with DAG("dag") as dag:
        up = task(task_id="up")(lambda: 1)()
        nested = {"app": app(up), "launcher": Torchrun(nproc_per_node=up), "mounts": [BindMount(up, "/in")]}
        for name, value in nested.items():
            TorchXOperator(task_id=name, **{name: value}, recovery=Recovery())
            TorchXOperator.partial(task_id=f"partial_{name}", **{name: value}, recovery=Recovery()).expand(cpu=[1])
            TorchXOperator.partial(task_id=f"expanded_{name}").expand(**{name: [value]})
        TorchXOperator(task_id="later").app = app(up)
    assert dag.get_task("up").downstream_task_ids == set(dag.task_ids) - {"up"}
    assert set(DagSerialization.from_dict(DagSerialization.to_dict(dag)).task_ids) == set(dag.task_ids)


def test_default_args_are_told_from_the_tasks_own_arguments():
    with DAG("dag", default_args={"cpu": 2, "gpu": 1}):
        params = TorchXOperator(task_id="job", component="utils.echo", gpu=4)._job_params({})
    assert (params.set_explicitly("cpu"), params.set_explicitly("gpu")) == (False, True)
