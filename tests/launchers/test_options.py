"""What each launcher makes of its options."""

import shutil
import venv
from dataclasses import fields
from datetime import timedelta

import pytest

from airflow_torchx.exceptions import InvalidJob
from airflow_torchx.launchers import FaultTolerance, Nsys, SlurmRay, SlurmTemplate, Torchrun
from tests.launchers.harness import build, command, run


def words(launcher, **params):
    return set(command(build(entrypoint="train.py", launcher=launcher, **params)))


@pytest.mark.parametrize(
    ("launcher", "params", "expected"),
    [
        (" TorchRun", {}, "torchrun --nnodes=1 --nproc_per_node=1 --rdzv_backend=static --max_restarts=0"),
        (Torchrun(), {"gpu": 8, "num_replicas": 4}, "--nnodes=4 --nproc_per_node=8"),
        (Torchrun("2", rdzv_id=7), {"gpu": 8}, "--nproc_per_node=2 --rdzv_id=7"),
        (Torchrun("GPU", rdzv_port="None"), {}, "--nproc_per_node=gpu"),
        (Torchrun(), {"num_replicas": 4, "min_replicas": 3}, "--nnodes=3:4 --rdzv_backend=c10d --max_restarts=1"),
        (Torchrun(), {"num_replicas": 4, "min_replicas": 3, "restart_policy": "HOT_SPARE"}, "--nnodes=3"),
        ("ft", {}, "ft_launcher --rdzv_backend=c10d --ft-log-level=INFO"),
        (
            FaultTolerance(cfg_path="ft.yaml", initial_rank_heartbeat_timeout=timedelta(minutes=1), log_level="debug"),
            {},
            "--ft-cfg-path=ft.yaml --ft-initial-rank-heartbeat-timeout=60.0 --ft-log-level=DEBUG",
        ),
        ("slurm_ray", {"cpu": 4, "gpu": 2}, "--num-cpus=4 --num-gpus=2"),
        (
            SlurmRay(metrics_port=1, dashboard_agent_port=2),
            {},
            "--metrics-export-port=1 --dashboard-agent-listen-port=2",
        ),
        (Torchrun(nsys=Nsys(extra_args="--trace-fork-before-exec=true")), {}, "--trace=nvtx,cuda"),
        (SlurmRay(nsys=Nsys(gpu_metrics="True")), {}, "--trace=nvtx,cuda --gpu-metrics-device=all profile_%h_%p"),
    ],
)
def test_options_are_read_as_people_type_them(launcher, params, expected):
    assert words(launcher, **params) >= set(expected.split())


def test_nsys_is_given_no_option_twice():
    given = words(Torchrun(nsys=Nsys(extra_args="-s cpu --trace=osrt")))
    assert {word for word in given if word.startswith(("--sample", "--trace", "-s"))} == {"-s", "--trace=osrt"}


@pytest.mark.parametrize("kind", [Torchrun, FaultTolerance, SlurmRay, SlurmTemplate, Nsys])
def test_every_option_but_a_templates_text_is_templated(kind):
    assert set(kind.template_fields) == {field.name for field in fields(kind)} - {"template_inline"}


def test_each_ray_cluster_has_a_secret_token_of_its_own():
    first, second = (build(entrypoint="train.py", launcher="slurm_ray") for _ in range(2))
    assert first.secret_env["RAY_AUTH_TOKEN"] != second.secret_env["RAY_AUTH_TOKEN"]


@pytest.mark.parametrize(
    ("launcher", "complaint"),
    [
        ("torchrum", "did you mean 'torchrun'"),
        ("mpi", "use one of ft, slurm_ray, slurm_template, torchrun"),
        (Torchrun, r"write Torchrun\(\)"),
        (Torchrun(0), "Torchrun.nproc_per_node=0"),
        (Torchrun(rdzv_port=70000), "Torchrun.rdzv_port=70000 is not a port"),
        (Torchrun(rdzv_backend="static"), "cannot honour min_replicas"),
        (Torchrun(nsys=True), r"write nsys=Nsys\(\)"),
        (Torchrun(nsys=Nsys(extra_args=["-o", "x"])), "use folder and filename"),
        (FaultTolerance(cfg_path="~/ft.yaml"), "write the whole path"),
        (FaultTolerance(rdzv_backend="etcd"), "use one of c10d"),
        (FaultTolerance(rank_heartbeat_timeout="soon"), "rank_heartbeat_timeout='soon'"),
        (FaultTolerance(rank_termination_signal="SIGNOPE"), "is not a signal"),
        (SlurmRay(gcs_server_port=6379, dashboard_port=6379), "give each its own"),
        (SlurmRay(env_vars={"A=secret": 1}), "env_vars has 'A';"),
        ("slurm_template", "neither template_path nor template_inline"),
        (SlurmTemplate("a.j2", "{{ command }}"), "both template_path and template_inline"),
        (SlurmTemplate("absent.j2"), "template_path='absent.j2' is not a file"),
        (SlurmTemplate(template_inline="{{ command }} {{ nope }}"), "'nope' is undefined; add it to template_vars"),
        (SlurmTemplate(template_inline="\n{{ command"), "not valid Jinja, at line 2"),
        (SlurmTemplate(template_inline="echo hi"), "never runs the task's command"),
        (SlurmTemplate(template_inline="{{ command }}", template_vars={"command": 1}), "choose another name"),
    ],
)
def test_bad_options_are_refused_with_a_remedy(launcher, complaint):
    with pytest.raises(InvalidJob, match=complaint):
        words(launcher, num_replicas=2, min_replicas=1)


@pytest.mark.parametrize(
    ("launcher", "program"),
    [
        ("torchrun", "torchrun"),
        ("ft", "ft_launcher"),
        ("slurm_ray", "ray"),
        (SlurmTemplate(None, "{{ command }}", nsys=Nsys()), "nsys"),
    ],
    ids=lambda value: value if isinstance(value, str) else "template",
)
def test_a_program_that_the_node_lacks_is_named(launcher, program, tmp_path):
    venv.create(tmp_path)
    for tool in ("sh", "bash", "true"):
        (tmp_path / "bin" / tool).symlink_to(shutil.which(tool))
    error = run(expected="FAILED", entrypoint="true", launcher=launcher, env={"PATH": tmp_path / "bin"})["error"]
    assert f"'{program}' was not found on PATH; install" in error["message"]


def test_a_failed_run_marks_its_own_line_of_a_shared_results_file(tmp_path):
    results = tmp_path / "results"
    (tmp_path / "ft_launcher").write_text(f"#!/bin/sh\necho 'other X' >>{results}\nexit 1\n")
    (tmp_path / "ft_launcher").chmod(0o755)
    job = {"entrypoint": "true", "launcher": FaultTolerance(job_results_file=results)}
    handle = run(cfg={"setup": f"PATH={tmp_path}:$PATH"}, expected="FAILED", **job)["handle"]
    assert results.read_text() == f"{handle.rpartition('/')[2]} F\nother X\n"


@pytest.mark.parametrize("launcher", [Torchrun, FaultTolerance, SlurmRay, SlurmTemplate])
def test_nemo_runs_nsys_options_are_refused_with_what_to_write(launcher):
    with pytest.raises(InvalidJob, match=r"has no option nsys_profile; write nsys=Nsys\(\)"):
        launcher(nsys_profile=True)
    with pytest.raises(InvalidJob, match=r"write nsys=Nsys\(trace=\['cuda'\], gpu_metrics=True\)"):
        launcher(nsys_profile=True, nsys_trace=["cuda"], nsys_gpu_metrics=True)


def test_head_setup_runs_on_the_head_and_fails_as_setup_does():
    launcher = SlurmRay(head_setup="f() { false; true; }\nf\nls /no/such/folder")
    error = run(expected="FAILED", entrypoint="true", launcher=launcher)["error"]
    assert error["message"].endswith("SlurmRay.head_setup failed: ls /no/such/folder (line 3)")
