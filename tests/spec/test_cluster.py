import json
import logging
from datetime import timedelta

import pytest

from airflow_torchx.exceptions import InvalidJob
from airflow_torchx.spec import ConnectionFields, resolve_cluster
from airflow_torchx.spec.implicit_local import ConnectionNotFound


def connection(host=None, **extra):
    return ConnectionFields("gpu", host=host, extra=json.dumps(extra))


def given(cluster):
    return cluster.options.model_dump(exclude_unset=True)


def test_options_merge_key_by_key_from_task_connection_dag_folder_and_home(tmp_path, home):
    (home / ".torchxconfig").write_text("[slurm]\npartition=home\nqos=home\naccount=home\ncomment=home\ntime=5\n")
    (tmp_path / ".torchxconfig").write_text("[slurm]\npartition=dag\nqos=dag\naccount=dag\ntime=None\nmail-user=dag\n")
    cluster = resolve_cluster(
        connection(scheduler="slurm", cfg={"partition": "conn", "qos": "conn", "job_dir": "/conn", "constraint": "a"}),
        cfg={"partition": "task", "mail_user": "task", "log_dir": "/task", "qos": None, "constraint": ""},
        folder=tmp_path,
    )
    assert given(cluster) == {
        "partition": "task",
        "mail_user": "task",
        "job_root": "/task",
        "qos": "conn",
        "account": "dag",
        "comment": "home",
    }
    assert cluster.index_root == "/conn"


def test_torchxconfig_variable_replaces_the_other_files(tmp_path, monkeypatch):
    (tmp_path / ".torchxconfig").write_text("[slurm]\nqos = dag\n")
    (tmp_path / "site.ini").write_text("[cli:run]\nscheduler = slurm\n[slurm]\npartition = site\n")
    monkeypatch.setenv("TORCHXCONFIG", str(tmp_path / "site.ini"))
    assert given(resolve_cluster(None, folder=tmp_path)) == {"partition": "site"}
    monkeypatch.setenv("TORCHXCONFIG", str(tmp_path / "missing.ini"))
    with pytest.raises(InvalidJob, match=r"TORCHXCONFIG=.*missing\.ini"):
        resolve_cluster(None, folder=tmp_path)


def test_the_scheduler_is_the_tasks_then_the_connections_then_the_files_then_local(tmp_path):
    assert resolve_cluster(None, folder=tmp_path).scheduler == "local"
    (tmp_path / ".torchxconfig").write_text("[cli:run]\nscheduler=slurm\n[local_cwd]\nprepend_cwd = yes\n")
    assert resolve_cluster(None, folder=tmp_path).scheduler == "slurm"
    assert resolve_cluster(connection(scheduler="LSF"), folder=tmp_path).scheduler == "lsf"
    cluster = resolve_cluster(connection(scheduler="lsf"), scheduler=" Local_CWD", folder=tmp_path)
    assert (cluster.scheduler, given(cluster)) == ("local", {"prepend_cwd": True})


def test_a_job_that_wants_whole_hosts_does_not_fall_back_on_the_worker():
    with pytest.raises(ConnectionNotFound, match=r'cfg\["exclusive"\] is an option for a cluster'):
        resolve_cluster(None, cfg={"time": "4:00:00", "exclusive": True})
    assert resolve_cluster(None, cfg={"exclusive": "False"}).scheduler == "local"


def test_a_torchxconfig_for_clusters_only_keeps_a_job_off_the_worker(tmp_path):
    (tmp_path / ".torchxconfig").write_text("[slurm]\npartition = gpu\n")
    with pytest.raises(ConnectionNotFound, match=r"\.torchxconfig has options for \[slurm\]"):
        resolve_cluster(None, folder=tmp_path)
    assert resolve_cluster(None, scheduler="local", folder=tmp_path).scheduler == "local"
    (tmp_path / ".torchxconfig").write_text("[slurm]\npartition = gpu\n[local_cwd]\n")
    assert resolve_cluster(None, folder=tmp_path).scheduler == "local"


CONFIG = """\
# Written by `torchx configure`, then edited. Café.
[kubernetes]
queue = #FIXME:(str) Volcano queue to schedule job in

[not_installed]
anything = goes

[cli:run]
scheduler = slurm  # the big one

[Slurm]
; for the nightly run
partition = "gpu"
time: 2:00:00
constraint = None
qos =
comment = run #5, lr=0.1, 100%% = 100%%
sbatch_args = --signal=USR1@60 --mail-type=END,FAIL --wckey=%j
setup =
    module load cuda  # 12
    export A=b
nomem = True
"""


@pytest.mark.parametrize(("encoding", "line_end"), [("utf-8", "\n"), ("utf-8-sig", "\r\n"), ("utf-8", "\r")])
def test_a_torchxconfig_is_read_as_people_save_it(tmp_path, caplog, encoding, line_end):
    (tmp_path / ".torchxconfig").write_bytes(CONFIG.replace("\n", line_end).encode(encoding))
    assert given(resolve_cluster(None, folder=tmp_path)) == {
        "partition": "gpu",
        "time": timedelta(hours=2),
        "comment": "run #5, lr=0.1, 100% = 100%",
        "sbatch_args": ("--signal=USR1@60", "--mail-type=END,FAIL", "--wckey=%j"),
        "setup": "module load cuda  # 12\nexport A=b",
    }
    assert [record.levelname for record in caplog.records if "nomem" in record.message] == ["WARNING"]


@pytest.mark.parametrize("encoding", ["utf-16", "cp1252"])
def test_a_torchxconfig_that_is_not_utf8_is_refused(tmp_path, encoding):
    (tmp_path / ".torchxconfig").write_text(CONFIG, encoding=encoding)
    with pytest.raises(InvalidJob, match=r"\.torchxconfig, line 1: .*save the file as UTF-8"):
        resolve_cluster(None, folder=tmp_path)


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ("token = hunter2\n", "line 1: text comes before any section"),
        ("[local]\nhunter2\n", "line 2: this is neither"),
        ("[local]\ntime = 1\ntime = hunter2\n", "line 3: 'time' is set twice"),
        ("[local_cwd]\ntime = soon\n", "[local]: cfg[\"time\"]='soon'"),
    ],
)
def test_a_broken_torchxconfig_is_named_with_the_line_and_not_quoted(tmp_path, text, words):
    (tmp_path / ".torchxconfig").write_text(text)
    with pytest.raises(InvalidJob, match=r"\.torchxconfig") as refusal:
        resolve_cluster(None, folder=tmp_path)
    assert words in str(refusal.value)
    assert "hunter2" not in str(refusal.value)


def test_extras_are_read_as_airflows_form_saves_them():
    saved = {
        "scheduler": "Slurm ",
        "cfg": '{"partition": "gpu", "qos": "", "exclusive": true}',
        "extra__torchx__env": "{'OMP_NUM_THREADS': 4}",
        "default_resource": '{"cpu": "8", "memmb": "16G", "gpu": null}',
        "key_file": "",
        "known_hosts": "/etc/hosts.known",
    }
    cluster = resolve_cluster(ConnectionFields("gpu", " login ", "2222", "", "hunter2", None, json.dumps(saved)))
    assert given(cluster) == {"partition": "gpu", "exclusive": True}
    assert (cluster.env, cluster.default_resource) == ({"OMP_NUM_THREADS": "4"}, {"cpu": 8, "memMB": 16384})
    endpoint = cluster.endpoint
    assert (endpoint.host, endpoint.port, endpoint.login) == ("login", 2222, None)
    assert endpoint.extra == {"known_hosts": "/etc/hosts.known"}
    assert "hunter2" not in repr(cluster)


def test_options_may_stand_beside_the_other_extras_as_in_a_uri():
    assert given(resolve_cluster(connection(scheduler="slurm", partition="gpu"))) == {"partition": "gpu"}


@pytest.mark.parametrize(
    ("fields", "words"),
    [
        (ConnectionFields("gpu", extra='{"private_key": "hunter2" "a": 1}'), "extra is not valid JSON"),
        (ConnectionFields("gpu", extra='["hunter2"]'), "extra is a list"),
        (connection(env="hunter2"), "env is not a dict"),
        (connection(schedular="slurm"), "did you mean 'scheduler'?"),
        (connection(config={"time": 5}), "did you mean 'cfg'?"),
        (connection(default_resource={"gpus": 1}), "did you mean 'gpu'?"),
        (connection(cfg={"time": "soon"}), "cfg[\"time\"]='soon'"),
        (connection(scheduler="", cfg={"partition": "gpu"}), "has a cluster's options but no scheduler"),
        (connection(host="login"), "has a host but no scheduler"),
    ],
)
def test_a_wrong_connection_is_named_and_its_secrets_are_not(fields, words):
    with pytest.raises(InvalidJob, match="connection 'gpu'") as refusal:
        resolve_cluster(fields)
    assert words in str(refusal.value)
    assert "hunter2" not in str(refusal.value)


def test_another_schedulers_key_is_skipped_with_a_log_line(caplog):
    caplog.set_level(logging.INFO)
    cluster = resolve_cluster(
        None, scheduler="local", cfg={"partition": "gpu", "lsf_queue": "long", "namespace": "ml", "time": 5}
    )
    assert given(cluster) == {"time": timedelta(minutes=5)}
    assert 'Skipping cfg["partition"]: it is an option of slurm' in caplog.text
    assert 'cfg["namespace"]: it is an option of kubernetes' in caplog.text


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        ({"scheduler": "slurm", "cfg": {"partiton": "gpu"}}, "did you mean 'partition'?"),
        ({"scheduler": "slurm", "cfg": {"mem": "16G"}}, "pass memMB= to the task"),
        ({"scheduler": "lsf", "cfg": {"time": "1:30"}}, "ambiguous on LSF"),
        ({"scheduler": "slrum"}, "scheduler='slrum' is not known; did you mean 'slurm'?"),
        ({"cfg": ["time", 5]}, "cfg is a list"),
    ],
)
def test_a_wrong_argument_is_refused_with_the_remedy(arguments, words):
    with pytest.raises(InvalidJob) as refusal:
        resolve_cluster(None, **arguments)
    assert words in str(refusal.value)


def test_a_dashboard_is_never_taken_for_a_login_node():
    with pytest.raises(InvalidJob, match="is a ray cluster"):
        resolve_cluster(connection("http://127.0.0.1:1", scheduler="ray"), scheduler="slurm")


@pytest.mark.parametrize(
    ("scheduler", "cfg"),
    [
        ("local_cwd", "log_dir=/a,prepend_cwd=True,auto_set_cuda_visible_devices=False"),
        ("slurm", "partition=a,time=10,comment=b,constraint=c,mail-user=d,mail-type=END,FAIL,job_dir=/a"),
        ("lsf", "lsf_queue=a,jobdir=/a,container_workdir=/b,host_network=False,shm_size=64m"),
        ("ray", "dashboard_address=127.0.0.1:1,requirements=requirements.txt"),
    ],
)
def test_the_cfg_of_a_torchx_run_command_is_taken_whole(scheduler, cfg):
    assert len(given(resolve_cluster(None, scheduler=scheduler, cfg=cfg))) == cfg.count("=")
