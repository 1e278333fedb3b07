import sys

import pytest
from torchx.specs import materialize_appdef
from torchx.specs.finder import get_component

from airflow_torchx.client.factory import client_for
from airflow_torchx.client.job import Job
from airflow_torchx.exceptions import InvalidJob
from airflow_torchx.spec import JobParams, build_spec, resolve_cluster
from airflow_torchx.spec.components import call_component

COMPONENT = """
from __future__ import annotations

from torchx.specs import AppDef, Role

from neighbour_of_component import PROGRAM


def train(*rest: str, lr: float, epochs: int = 1, tags: list[str] | None = None, fast: bool = False) -> AppDef:
    assert lr > 0, "lr must be positive"
    return AppDef("train", [Role("trainer", "", entrypoint=PROGRAM, args=[repr((lr, epochs, tags, fast)), *rest])])


def nothing() -> AppDef:
    pass
"""


@pytest.fixture
def repository(tmp_path):
    (tmp_path / "ml").mkdir()
    (tmp_path / "ml/jobs.py").write_text(COMPONENT)
    (tmp_path / "ml/neighbour_of_component.py").write_text("PROGRAM = 'echo'")
    (tmp_path / "ml/broken.py").write_text("def train(:")
    return tmp_path


@pytest.mark.parametrize(
    ("name", "args", "defaults"),
    [
        ("utils.echo", ["--msg", "a b", "--num_replicas=2"], {}),
        ("utils.sh", ["--cpu", "3", "--", "ls", "-l", "--", "x"], {}),
        ("utils.python", ["-m", "pip", "list", "--user"], {"memMB": "64"}),
        ("dist.ddp", ["-j", "1:2x4", "--script", "a.py", "--env", "A=1,2,B=3", "--debug", "True", "--", "--lr=1"], {}),
        ("dist.ddp", ["-m", "a", "-h", "gpu.small", "--mounts", "type=bind,src=/a,dst=/b"], {"script_args": "-x 1"}),
    ],
)
@pytest.mark.filterwarnings("ignore:.*Deprecated")
def test_a_command_line_means_what_it_does_to_torchx_run(name, args, defaults):
    assert call_component(name, args, defaults, None) == materialize_appdef(get_component(name).fn, args, defaults)


@pytest.mark.parametrize(
    "args",
    [
        ["--lr", 0.5, "--epochs", 3, "--tags", "a,b", "--fast", True, "--", "-v", "x y"],
        "--lr 0.5 --epochs=3 --tags a,b --fast true -- -v 'x y'",
        {"lr": 0.5, "epochs": 3, "tags": ["a", "b"], "fast": True, "rest": ["-v", "x y"]},
        {"lr": "0.5", "epochs": "3", "tags": "['a', 'b']", "fast": "True", "rest": "-v 'x y'"},
    ],
)
def test_a_files_component_takes_a_command_line_or_keywords(build, repository, args):
    path = list(sys.path)
    (role,) = build(component="ml/jobs.py:train", component_args=args).app.roles
    assert (role.entrypoint, role.args) == ("echo", ["(0.5, 3, ['a', 'b'], True)", "-v", "x y"])
    assert sys.path == path


def test_a_repository_that_works_with_torchx_run_needs_no_argument(build, repository):
    (repository / ".torchxconfig").write_text(
        "[cli:run]\ncomponent = ml/jobs.py:train\nworkspace = file://ml\n"
        "[component:ml/jobs.py:train]\nLR = '0.1'\nepochs = 5\ntags = None\n"
        "[torchx:tracker]\nfsspec =\n[tracker:fsspec]\nconfig = /runs\n"
    )
    job = build()
    assert job.app.roles[0].args == ["(0.1, 5, None, False)"]
    assert job.app.roles[0].env == {"TORCHX_TRACKERS": "fsspec", "TORCHX_TRACKER_FSSPEC_CONFIG": "/runs"}
    assert job.workspace.folder == repository / "ml"
    job = build(component_args={"epochs": 0}, workspace="")
    assert (job.app.roles[0].args, job.workspace) == (["(0.1, 0, None, False)"], None)


@pytest.mark.parametrize(
    ("component", "args", "words"),
    [
        ("dist.dpp", None, "did you mean 'dist.ddp'?"),
        ("ml/jobs.py", None, '"ml/jobs.py:train"'),
        ("jobs.py:train", None, "jobs.py, which is not a file"),
        ("ml/jobs.py:trian", None, "did you mean 'train'?"),
        ("ml/broken.py:train", None, "SyntaxError"),
        ("ml/jobs.py:nothing", None, "returned a NoneType"),
        ("ml/jobs.py:train", None, "lacks 'lr'"),
        ("ml/jobs.py:train", ["--lr"], "--lr: expected one argument"),
        ("ml/jobs.py:train", ["--lr", "high"], "component_args[\"lr\"]='high' is not a number"),
        ("ml/jobs.py:train", ["--lr", "1", "--epoks=2"], "did you mean 'epochs'?"),
        ("ml/jobs.py:train", ["--lr", "1", "--lr", "2"], "--lr is given twice"),
        ("ml/jobs.py:train", {"lr": 1, "tag": "a"}, "did you mean 'tags'?"),
        ("ml/jobs.py:train", {"lr": -1}, "AssertionError: lr must be positive"),
    ],
)
def test_a_wrong_component_is_refused_with_the_remedy(build, repository, component, args, words):
    with pytest.raises(InvalidJob) as refusal:
        build(component=component, component_args=args)
    assert words in str(refusal.value)


@pytest.mark.filterwarnings("ignore:.*Deprecated")
def test_a_built_in_component_loses_its_docker_image_only_on_a_bare_cluster(build):
    arguments = {"component": "dist.ddp", "component_args": {"script": "a.py", "memMB": "2G"}}
    (role,) = build(**arguments).app.roles
    assert (role.image, role.port_map, role.resource.memMB) == ("", {}, 2048)
    assert "torchx" in build({"cfg": {"container_runtime": "docker"}}, **arguments).app.roles[0].image


RENDEZVOUS = """
import os, pathlib, time
import torch, torch.distributed as dist

dist.init_process_group("gloo")
pathlib.Path(f"met-{os.environ['JOB']}").touch()
while len(list(pathlib.Path().glob("met-*"))) < 2:  # Both jobs hold their ports at once.
    time.sleep(0.1)
total = torch.tensor(int(os.environ["JOB"]))
dist.all_reduce(total)
print("total", int(total))
"""


@pytest.mark.torch
@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:.*Deprecated")
def test_two_ddp_jobs_share_a_host(tmp_path):
    (tmp_path / "meet.py").write_text(RENDEZVOUS)
    client = client_for(resolve_cluster(None, cfg={"job_root": tmp_path / "jobs", "time": 10}))
    jobs = []
    for number in (1, 10):
        params = JobParams(component="dist.ddp", component_args="-j 2x1 --script meet.py", env={"JOB": number})
        sent = client.start(build_spec(params, client.cluster, folder=tmp_path, default_name="ddp"), f"ddp/{number}")
        jobs.append(Job(client, client.handle(sent.app_id)))
    try:
        for job, total in zip(jobs, (2, 20), strict=True):
            assert job.wait(600).error is None
            assert any(line.endswith(f"total {total}") for line in job.logs("meet", 1))
    finally:
        for job in jobs:
            job.cancel()


@pytest.mark.filterwarnings("ignore:.*Deprecated")
def test_ddp_meets_on_the_jobs_own_port_unless_one_is_named(build):
    def command(**more):
        job = build(component="dist.ddp", component_args={"j": "2x1", "script": "a.py", **more})
        return " ".join(job.app.roles[0].args)

    assert ":=localhost}:$${TORCHX_RANK0_PORT} " in command()
    assert ":=localhost}:1234 " in command(rdzv_port=1234)
