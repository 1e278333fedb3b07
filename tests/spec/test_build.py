import copy
import dataclasses
import json
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st
from torchx import specs
from torchx.specs import AppDef, BindMount, DeviceMount, Resource, Role, VolumeMount

from airflow_torchx import Recovery
from airflow_torchx.exceptions import InvalidJob
from airflow_torchx.models.job_spec import restart_policy
from airflow_torchx.runtime import macros


def size(role):
    return role.resource.cpu, role.resource.gpu, role.resource.memMB


def an_app(**role):
    return {"name": "app", "roles": [{"name": "a", "entrypoint": "true", **role}]}


def nested(depth):
    return json.loads("[" * depth + "]" * depth)


def test_an_entrypoint_becomes_the_role_worker(build, tmp_path):
    job = build(
        entrypoint=Path("train.py"),
        args=["--lr", 0.1, {"a": [1]}],
        num_replicas="4",
        min_replicas="2",
        cpu="8",
        memMB="16 GiB",
        secret_env={"PIN": 1234},
        workdir="~/run",
        recovery={"preempted": "2"},
    )
    (role,) = job.app.roles
    assert (job.app.name, role.name, role.entrypoint) == ("task", "worker", "train.py")
    assert role.args == ["--lr", "0.1", '{"a": [1]}']
    assert (role.num_replicas, role.min_replicas, size(role)) == (4, 2, (8, -1, 16384))
    assert (job.secret_env, job.workdir, job.dag_folder) == ({"PIN": "1234"}, "~/run", str(tmp_path))
    assert job.recovery == Recovery(preempted=2)


@given(st.lists(st.sampled_from(["$", "$$", "{", "}", "${HOME}", "$(id)", "$app_id", " ", "\n", "'", "é", ","])))
def test_text_reaches_the_program_unchanged_but_for_the_macros(build, pieces):
    text = "".join(pieces)
    (role,) = build(entrypoint="echo", args=[text, f"{text}-${{app_id}}"], env={"A": text}).app.roles
    expanded = [macros.expand(word, {"app_id": "ID"}) for word in (*role.args, role.env["A"])]
    assert expanded == [text, f"{text}-ID", text]


def test_a_list_that_a_template_printed_is_still_a_list(build):
    assert build(entrypoint="echo", args="['--tag', 'a b', 3]").app.roles[0].args == ["--tag", "a b", "3"]


def test_env_merges_from_the_connection_the_role_and_the_task(build):
    extra = {"env": {"A": "conn $", "B": "conn", "C": "conn"}}
    job = build(extra, app=an_app(env={"B": "role $$", "C": "role"}), env={"C": "task $$"})
    assert {name: macros.expand(value, {}) for name, value in job.app.roles[0].env.items()} == {
        "A": "conn $",
        "B": "role $",
        "C": "task $$",
    }


@pytest.mark.parametrize(
    ("params", "expected"),
    [
        ({}, (2, 1, 512)),
        ({"gpu": 0, "cpu": "4"}, (4, 0, 512)),
        ({"resource": "aws_t3.medium", "memMB": 100}, (2, 0, 100)),
        ({"resource": Resource(3, -1, -1), "cpu": 9, "defaulted": frozenset({"cpu"})}, (3, 1, 512)),
    ],
)
def test_a_size_is_the_tasks_then_the_named_resources_then_the_connections(build, params, expected):
    job = build({"default_resource": {"cpu": 2, "gpu": 1, "memMB": 512}}, entrypoint="true", **params)
    assert size(job.app.roles[0]) == expected


def test_a_named_resource_keeps_its_devices(build):
    resource = build(entrypoint="true", resource="aws_trn1.32xlarge").app.roles[0].resource
    assert resource == specs.resource(h="aws_trn1.32xlarge")
    assert resource.devices["vpc.amazonaws.com/efa"] == 8


def test_the_callers_app_is_left_as_it_was(build):
    app = AppDef("mine", [Role("a", "", entrypoint="true", args=[1], env={"A": 1}, num_replicas=3, min_replicas=2)])
    before = copy.deepcopy(app)
    extra = {"default_resource": {"cpu": 2}, "env": {"B": "2"}}
    job = build(extra, app=app, name="other", env={"C": "3"}, restart_policy="HOT_SPARE")
    assert (job.app.name, job.app.roles[0].args, size(job.app.roles[0])) == ("other", ["1"], (2, -1, -1))
    assert app == before
    assert specs.NULL_RESOURCE.cpu == -1


def test_an_app_as_plain_json_is_the_same_job(build):
    mounts = [BindMount("/a", "/b", read_only=True), VolumeMount("v", "/v"), DeviceMount("/dev/a", "/dev/b", "r")]
    role = Role("a", "img", entrypoint="true", resource=Resource(1, 0, 64, devices={"d": 2}), port_map={"web": 80})
    app = AppDef("app", [role, dataclasses.replace(role, name="b", mounts=mounts, max_retries=2)], {"team": "ml"})
    assert build(app=json.loads(json.dumps(dataclasses.asdict(app)))).app == build(app=app).app == app


@pytest.mark.parametrize(
    "mounts",
    [
        "type=bind,src=~/a,dst=/a,readonly,type=device,src=/dev/x",
        ["type=bind", "src=~/a", "dst=/a", "readonly", "type=device", "src=/dev/x"],
        ["source=~/a, target=/a, type=bind, readonly=true", "type=device,src=/dev/x,perm=rwm"],
        [{"type": "bind", "src": "~/a", "dst": "/a", "read_only": "True"}, DeviceMount("/dev/x", "/dev/x")],
    ],
)
def test_mounts_are_objects_dicts_or_torchxs_strings(build, mounts):
    expected = [BindMount("~/a", "/a", read_only=True), DeviceMount("/dev/x", "/dev/x")]
    assert build(entrypoint="true", mounts=mounts).app.roles[0].mounts == expected


@pytest.mark.parametrize(
    ("params", "expected"),
    [
        ({"app": an_app()}, ("APPLICATION", 0)),
        ({"app": an_app(max_retries=2, retry_policy="replica")}, ("REPLICA", 2)),
        ({"app": an_app(max_retries=2), "max_restarts": "0"}, ("APPLICATION", 0)),
        ({"app": an_app(retry_policy="ROLE"), "max_restarts": 3}, ("ROLE", 3)),
        ({"app": an_app(num_replicas=5, min_replicas=3), "restart_policy": "hot-spare"}, ("HOT_SPARE", 2)),
        ({"entrypoint": "true", "restart_policy": specs.RetryPolicy.REPLICA, "max_restarts": 1}, ("REPLICA", 1)),
    ],
)
def test_restarts_come_from_the_task_then_the_role(build, params, expected):
    (role,) = build(**params).app.roles
    assert (restart_policy(role), role.max_retries) == expected


def test_default_args_of_another_form_are_ignored(build):
    defaults = {"entrypoint": "python", "gpu": 8, "launcher": "torchrun", "image": "x"}
    (role,) = build(app=an_app(), defaulted=frozenset(defaults), **defaults).app.roles
    assert (role.entrypoint, role.image, size(role)) == ("true", "", (-1, -1, -1))


def test_sbatch_lines_in_an_entrypoint_get_a_warning(build, tmp_path, caplog):
    (tmp_path / "my job.sh").write_text("#!/bin/sh\n#SBATCH --nodes=2\n")
    build(entrypoint="my job.sh")
    assert "#SBATCH" in caplog.text


TRUE = {"entrypoint": "true"}
REFUSALS = [
    ({}, "there is nothing to run"),
    ({"entrypoint": ""}, "entrypoint='' is empty"),
    ({**TRUE, "component": "utils.echo"}, "entrypoint and component each say what to run"),
    ({"component": "utils.echo", "gpu": 1}, "gpu goes with entrypoint, not with component; say it in component_args"),
    ({**TRUE, "component_args": ["a"]}, "component_args goes with component"),
    ({"entrypoint": "python train.py --token hunter2"}, "is a command line"),
    ({"entrypoint": ["python", "train.py"]}, "the rest as args"),
    ({**TRUE, "args": "--token hunter2"}, "args is a str; write a list"),
    ({**TRUE, "args": ["--data", None]}, "args[1] has no value"),
    ({**TRUE, "args": [object()]}, "args[0] is an object"),
    ({**TRUE, "args": ["hunter2\0"]}, "args[0] holds a NUL"),
    ({**TRUE, "args": ["hunter2\ud800"]}, "args[0] holds half of a Unicode character"),
    ({**TRUE, "args": ["hunter2" * 20_000]}, "args[0] has 140,000 bytes, and the limit is 131,071"),
    ({**TRUE, "args": ["x" * 100_000] * 11}, "over the limit of 1 MiB together"),
    ({**TRUE, "args": ["x"] * 300_000}, "args is over the limit of 1 MiB"),
    ({**TRUE, "args": [nested(65)]}, "nested more than 64 levels"),
    ({**TRUE, "env": {"TOKEN=hunter2": ""}}, "env has the name 'TOKEN=...'"),
    ({**TRUE, "env": {"a.b": ""}, "extra": {"setup": "true"}}, "which bash cannot set"),
    ({**TRUE, "env": ["A=hunter2"]}, "env is a list"),
    ({**TRUE, "secret_env": {"TOKEN": "hunter2\0"}}, 'secret_env["TOKEN"] holds a NUL'),
    ({**TRUE, "num_replicas": 0}, "num_replicas=0 is not a positive count"),
    ({**TRUE, "num_replicas": 10**9}, "over the limit of 16,384"),
    ({**TRUE, "num_replicas": 2, "min_replicas": 3}, "min_replicas=3 is above num_replicas=2"),
    ({**TRUE, "gpu": "0.5"}, "gpu='0.5' is not a count"),
    ({**TRUE, "resource": "gpu.smal"}, "gpu.small"),
    ({**TRUE, "max_restarts": -1}, "max_restarts=-1"),
    ({**TRUE, "restart_policy": "always"}, "use one of APPLICATION, REPLICA, HOT_SPARE"),
    ({**TRUE, "restart_policy": "HOT_SPARE", "num_replicas": 2}, "has no spare"),
    ({**TRUE, "recovery": True}, "write Recovery()"),
    ({**TRUE, "recovery": {"prempted": 1}}, "did you mean 'preempted'?"),
    ({**TRUE, "mounts": ["/data:/data"]}, "type=bind,src=/data,dst=/data"),
    ({**TRUE, "mounts": "type=bind,src=/a"}, "absolute dst"),
    ({**TRUE, "mounts": "type=tmpfs,dst=/a"}, "use bind, volume or device"),
    ({**TRUE, "workspace": "missing"}, "missing' does not exist"),
    ({**TRUE, "resource": {"devices": {"d": "x"}}}, 'resource["devices"]["d"]=\'x\' is not a count'),
    ({**TRUE, "env": {"TOKEN=hunter2": None}}, 'env["TOKEN"] has no value'),
    ({"app": an_app(env={"A": "hunter2"}, resource={"cpu": "x"})}, 'app["roles"][0]["resource"]["cpu"]=\'x\' is not'),
    ({"app": {"roles": ["hunter2"]}}, 'app["roles"][0] is not a dict'),
    ({"app": "hunter2"}, "app is not a dict"),
    ({"app": 3}, "app is an int"),
    ({"app": {"name": "a"}}, "app has no roles"),
    ({"app": {"roles": [{"entrypoint": "a"}] * 2}}, "2 roles named 'worker'"),
    ({"app": {"roles": [{"name": "a"}]}}, "entrypoint is empty"),
    ({"app": an_app(name="a/b")}, "the role name 'a/b'"),
    ({"app": an_app(replicas=2)}, "did you mean 'num_replicas'?"),
    ({"app": an_app(gpu=2)}, 'write "resource": {"gpu": ...}'),
    ({"app": an_app(metadata={"a": nested(70)})}, "nested more than 64 levels"),
]


@pytest.mark.parametrize(("params", "words"), REFUSALS, ids=[words for _, words in REFUSALS])
def test_a_wrong_job_is_refused_with_the_remedy_and_no_secret(build, params, words):
    with pytest.raises(InvalidJob) as refusal:
        build(**params)
    assert words in str(refusal.value)
    assert "hunter2" not in str(refusal.value)
