import inspect
import signal
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from types import SimpleNamespace

import pytest
import yaml
from torchx.schedulers import DEFAULT_SCHEDULER_MODULES, get_scheduler_factories
from torchx.specs import AppState

from airflow_torchx import Recovery
from airflow_torchx.backends.cluster_client import LogRange
from airflow_torchx.backends.torchx import options
from airflow_torchx.client.factory import client_for
from airflow_torchx.client.job import Job
from airflow_torchx.exceptions import ClusterUnreachable, InvalidJob
from airflow_torchx.spec import JobParams, build_spec, resolve_cluster
from tests.backends.torchx import site_plugin


@pytest.fixture
def site(tmp_path, monkeypatch):
    """The plugin, whose local scheduler takes over the signal handlers."""
    handlers = {number: signal.getsignal(number) for number in (signal.SIGTERM, signal.SIGINT)}
    monkeypatch.setattr(options, "get_scheduler_factories", lambda: {"site": site_plugin.create_scheduler})
    options.get_scheduler.cache_clear()
    scheduler = options.get_scheduler("site")

    def client(**cfg):
        cfg = {"team": "ml", "log_dir": tmp_path / "logs", "job_root": tmp_path / "root", **cfg}
        return client_for(resolve_cluster(None, scheduler="site", cfg=cfg))

    def spec(script="true", **params):
        params = JobParams(**{"entrypoint": "sh", "args": ["-c", script], **params})
        return build_spec(params, client().cluster, folder=tmp_path, default_name="train")

    def submit(job, key="key"):
        return Job(client(), client().handle(client().start(job, key).app_id))

    yield SimpleNamespace(scheduler=scheduler, client=client, spec=spec, submit=submit)
    scheduler.local.close()
    options.get_scheduler.cache_clear()
    for number, handler in handlers.items():
        signal.signal(number, handler)


def test_installing_us_hides_none_of_torchxs_schedulers():
    assert set(get_scheduler_factories()) >= set(DEFAULT_SCHEDULER_MODULES) >= {"kubernetes", "local_docker"}


@pytest.mark.slow
def test_a_plugin_is_found_by_its_entry_point_and_runs_a_job(tmp_path, pytestconfig):
    info = tmp_path / "site_plugin-1.dist-info"
    info.mkdir()
    (info / "METADATA").write_text("Name: site-plugin\nVersion: 1\n")
    (info / "entry_points.txt").write_text(f"[torchx.schedulers]\nMySite = {site_plugin.__name__}:create_scheduler\n")
    program = f"""
import sys
sys.path += [{str(tmp_path)!r}, {str(pytestconfig.rootpath)!r}]
from airflow_torchx.hooks import TorchXHook
job = TorchXHook(scheduler="mysite", cfg={{"team": "ml", "log_dir": {str(tmp_path)!r}}}).submit(
    {{"roles": [{{"entrypoint": "echo", "args": ["hello"]}}]}}
)
print(job.wait(120).state.name, *job.logs())
"""
    done = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True, cwd=tmp_path)
    assert "SUCCEEDED hello" in done.stdout, done.stderr


def test_a_job_runs_with_its_macros_workspace_and_logs(site, tmp_path):
    (tmp_path / "code").mkdir()
    for name, text in {".gitignore": ".*", "a.py": "", ".env": ""}.items():
        (tmp_path / "code" / name).write_text(text)
    job = site.submit(site.spec("echo ${replica_id} $FILES '$$'; echo two", num_replicas=2, workspace="code"))
    pushed = job.wait(120).to_dict()
    assert (pushed["state"], pushed["error"], len(pushed["replicas"])) == ("SUCCEEDED", None, 2)
    assert pushed["logs"] == {"worker/0": "0 a.py $$\ntwo", "worker/1": "1 a.py $$\ntwo"}
    assert job.handle == f"site://airflow/{pushed['scheduler_id']}"

    app_id, client = pushed["scheduler_id"], site.client()
    windows = [LogRange(app_id, "worker/1", 2, 4), LogRange(app_id, "worker/1", 2, 4, newest=True)]
    assert client.read(windows) == [(2, b"a.py", 14), (10, b"two\n", 14)]
    assert [manifest["app_id"] for manifest in client.manifests()] == [app_id]


def test_a_failure_quotes_the_error_file(site):
    report = '{"message": {"message": "ValueError: bad batch", "extraInfo": {"py_callstack": "Traceback"}}}'
    error = site.submit(site.spec(f"echo '{report}' > $TORCHELASTIC_ERROR_FILE; exit 1")).wait(120).error
    assert (error["kind"], error["message"], error["traceback"]) == (
        "application",
        "ValueError: bad batch",
        "Traceback",
    )


def test_one_key_makes_one_job_even_at_once(site):
    with ThreadPoolExecutor(4) as pool:
        handles = {job.handle for job in pool.map(site.submit, [site.spec()] * 4)}
    assert len(handles) == len(site.scheduler.scheduled) == 1


def test_a_submission_whose_answer_is_lost_is_found_and_not_repeated(site):
    other = site.submit(site.spec(), key="other").handle.rpartition("/")[2]
    site.scheduler.loses_next_answer = True
    job = site.submit(site.spec(f"echo {other}"))
    assert site.scheduler.scheduled == [other, job.status().scheduler_id]


def test_a_refusal_is_quoted_and_leaves_the_key_free(site):
    with pytest.raises(InvalidJob, match=r"site refused the job: .*no budget left"):
        site.client(team="broke").start(site.spec(), "key")
    assert not site.client().start(site.spec(), "key").adopted


def test_cancelled_unreachable_and_lost_are_told_apart(site):
    job = site.submit(site.spec("exec sleep 600"))
    site.scheduler.down = True
    with pytest.raises(ClusterUnreachable, match="refused"):
        job.status()
    site.scheduler.down = False
    job.cancel()
    assert (job.status().state, job.status().error["kind"]) == (AppState.CANCELLED, "cancelled")
    unknown = Job(site.client(), "site://airflow/unknown").status()
    assert (unknown.state, unknown.error["kind"], unknown.exists) == (AppState.FAILED, "lost", False)


def test_secrets_are_masked_in_the_request_and_the_logs(site):
    spec = replace(site.spec("echo $A hunter2", env={"A": "private"}), secrets=("hunter2",))
    job = site.submit(spec)
    request = site.client().request(job.wait(120).scheduler_id)
    assert "echo $$A ***" in request
    assert "private" not in request
    assert list(job.logs()) == ["private ***"]


def test_the_schedulers_own_options_are_read_as_people_type_them(site):
    given = site.client(Priority="-5", labels="a:1;b:x:y", partition="slurm's").cluster.options.for_torchx()
    assert (given["priority"], given["labels"], "partition" in given) == (-5, {"a": "1", "b": "x:y"}, False)
    for cfg, words in [
        ({"prority": 1}, "did you mean 'priority'"),
        ({"priority": "high"}, r"cfg\[\"priority\"\]='high'"),
        ({"time": 5}, "cannot be honoured"),
        ({"team": None}, "is required by site"),
    ]:
        with pytest.raises(InvalidJob, match=words):
            site.client(**cfg).preview(site.spec(), "key")


@pytest.mark.parametrize(
    ("params", "name"),
    [
        ({"secret_env": {"A": "b"}}, "secret_env"),
        ({"workdir": "/a", "checkpoint_dir": "/b"}, "workdir, checkpoint_dir"),
        ({"recovery": Recovery()}, "recovery"),
        ({"args": ["${result_file}"]}, "the macro ${result_file}"),
        ({"launcher": "torchrun"}, "a launcher or @task.torchx"),
    ],
)
def test_what_needs_our_supervisor_is_refused(site, params, name):
    with pytest.raises(InvalidJob) as refusal:
        site.submit(site.spec(**params))
    assert f"{name} cannot be honoured on site" in str(refusal.value)
    assert not site.scheduler.scheduled


# TorchX's later releases have dropped MCAD.
KUBERNETES = {"kubernetes": ("Job", {"queue": "ml"}), "kubernetes_mcad": ("AppWrapper", {"priority": "5"})}


@pytest.mark.parametrize("scheduler", sorted(KUBERNETES.keys() & DEFAULT_SCHEDULER_MODULES.keys()))
def test_a_dry_run_on_kubernetes_shows_its_manifest(scheduler):
    kind, cfg = KUBERNETES[scheduler]
    if options.options_type(scheduler).key_for("validate_spec"):  # Later releases would ask a cluster to check it.
        cfg = {**cfg, "validate_spec": "false"}
    cluster = resolve_cluster(None, scheduler=scheduler.upper(), cfg={"namespace": "team", **cfg})

    def preview(**params):
        job = build_spec(JobParams(entrypoint="train", **params), cluster, folder=None, default_name="nightly")
        return client_for(cluster).preview(job, "key")

    request = preview(image="trainer:1", args=["$HOME"], num_replicas=2, gpu=8, env={"TOKEN": "hunter2"})
    assert yaml.safe_load(request)["kind"] == kind
    assert [request.count(text) for text in ("image: trainer:1", "- $HOME", "hunter2")] == [2, 2, 0]
    assert "nvidia.com/gpu: '8'" in request
    with pytest.raises(InvalidJob, match="image is missing"):
        preview()
    with pytest.raises(InvalidJob, match="HOT_SPARE' cannot be honoured"):
        preview(image="trainer:1", num_replicas=2, min_replicas=1, restart_policy="HOT_SPARE")


PLUGIN_DAG = """
from airflow.sdk import DAG

from airflow_torchx.operators import TorchXOperator
from airflow_torchx.backends.torchx import options

import site_plugin

options.get_scheduler_factories = lambda: {"site": site_plugin.create_scheduler}

with DAG("plugin", default_args={"scheduler": "site", "cfg": {"team": "ml", "log_dir": "LOGS"}}):
    TorchXOperator(task_id="good", component="utils.echo", component_args={"msg": "hello from the site"})
    TorchXOperator(task_id="bad", entrypoint="false")
"""


def test_a_task_runs_on_a_plugin_scheduler(dag_test, tmp_path):
    plugin = {"site_plugin.py": inspect.getsource(site_plugin)}
    run = dag_test(PLUGIN_DAG.replace("LOGS", str(tmp_path / "logs")), files=plugin)
    assert (run["good"].state, run["bad"].state) == ("success", "failed")
    assert "[echo/0] hello from the site" in run["good"].log
    assert run["good"].xcom["handle"].startswith("site://airflow/echo-")
    assert run["bad"].xcom["error"]["kind"] == "application"
