"""Scalars from the files that real TensorBoard writers make, for jobs on this machine."""

import math
import time

import pytest
from torchx.specs import AppDef, Role

from airflow_torchx.client.tensorboard import ScalarReader
from airflow_torchx.exceptions import InvalidJob
from airflow_torchx.hooks import TorchXHook
from airflow_torchx.runtime import event_files
from airflow_torchx.runtime.record import JobFolder
from airflow_torchx.runtime.replica.event_relay import EventRelay

NAME = "events.out.tfevents.$(date +%s).host"


@pytest.fixture
def events(tmp_path):
    """Return a function that writes a file of these scalars, and returns its path."""
    from tensorboardX import SummaryWriter

    def write(name, **scalars):
        with SummaryWriter(str(tmp_path / name)) as writer:
            for tag, values in scalars.items():
                for step, value in enumerate(values):
                    writer.add_scalar(tag, value, step)
            writer.add_text("notes", "x" * 100_000)
        return next((tmp_path / name).iterdir())

    return write


def curves(script, **params):
    hook = TorchXHook(scheduler="local")
    app = AppDef("events", [Role(name="worker", image="", entrypoint="sh", args=["-ec", script])])
    status = hook.submit(app, **params).wait(timeout=120)
    assert status.state.name == "SUCCEEDED"
    found = ScalarReader(hook.client, status.handle.rpartition("/")[2]).read(ended=True)
    return {name: values for name, (_, values) in found.columns.items()}


def test_the_checkpoint_and_working_folders_are_searched_and_runs_are_told_apart(events):
    train, validation = events("a", loss=[3, 0.1]), events("b", loss=[4])
    script = f"""mkdir -p logs/validation $TORCHX_CHECKPOINT_DIR/runs/1
    cp {train} $TORCHX_CHECKPOINT_DIR/runs/1/{NAME}; cp {validation} logs/validation/{NAME}"""
    assert curves(script) == {"loss": [3, 0.1], "loss (logs/validation)": [4]}


def test_in_a_shared_folder_older_files_are_left_out_and_the_folder_is_named(events, tmp_path):
    (shared := tmp_path / "shared").mkdir()
    events("old", loss=[9]).rename(shared / f"events.out.tfevents.{int(time.time()) - 60}.host")
    assert curves(f"cp {events('new', loss=[1])} {NAME}", workdir=str(shared)) == {f"loss ({shared})": [1]}


@pytest.mark.parametrize(
    ("metrics_dir", "folder"), [("tb", "tb"), ("${checkpoint_dir}/tb", "$TORCHX_CHECKPOINT_DIR/tb")]
)
def test_metrics_dir_is_the_only_place_searched(events, metrics_dir, folder):
    script = f"mkdir {folder}; cp {events('a', loss=[1])} {folder}/{NAME}; cp {events('b', other=[2])} {NAME}"
    assert curves(script, metrics_dir=metrics_dir) == {"loss": [1]}


@pytest.mark.parametrize("metrics_dir", ["${app_id}/tb", "${outputs.absent}"])
def test_an_unknown_macro_in_metrics_dir_is_refused(metrics_dir):
    with pytest.raises(InvalidJob, match="macro"):
        curves("true", metrics_dir=metrics_dir)


@pytest.mark.parametrize(
    ("metrics_dir", "folder"),
    [("~/tb", "~/tb"), ("tb", "~/work/tb"), (None, "/model/"), ("${outputs.model}/runs", "/model/runs")],
)
def test_outputs_are_searched_and_the_home_is_left_for_the_cluster_to_expand(metrics_dir, folder):
    plan = {"workspace": None, "workdir": "~/work", "private_dir": "/own", "checkpoint_dir": "/saved"}
    folders = event_files.folders_of({**plan, "outputs": {"model": "/model/"}, "metrics_dir": metrics_dir})
    assert folder in {each.replace("//", "/") for each in folders}


def test_on_ray_a_file_that_two_roles_see_is_relayed_once(events, tmp_path):
    plan = {"workspace": None, "workdir": None, "dag_folder": None, "metrics_dir": None, "outputs": {}}
    plan["private_dir"] = plan["checkpoint_dir"] = str(tmp_path / "a")
    relays = [EventRelay(JobFolder(str(tmp_path / "job")), plan) for _ in range(2)]
    events("a", loss=[1])
    assert [len(list(relay.new_events(last=True))) for relay in relays] == [1, 0]


def test_a_link_is_not_followed(events):
    file = events("a", loss=[1])
    assert curves(f"ln -s {file} {NAME}; ln -s {file.parent} folder") == {}


def test_a_record_that_is_half_written_is_read_once_it_is_whole(events, tmp_path):
    data, growing = events("a", loss=range(10)).read_bytes(), tmp_path / "growing"
    positions, lines = {str(growing): {"run": ".", "offset": 0}}, b""
    for size in (5, 100, 133, 134, len(data) - 1, len(data)):
        growing.write_bytes(data[:size])
        found = event_files.read(positions)
        positions, lines = found["positions"], lines + found["data"]
    assert lines == event_files.read({str(growing): {"run": ".", "offset": 0}})["data"]
    assert len(lines.splitlines()) == 11  # The file's version comes first, and the long text is left out.


@pytest.mark.torch
@pytest.mark.slow
def test_pytorchs_writer_is_read_in_both_its_styles(tmp_path):
    from torch.utils.tensorboard import SummaryWriter

    with SummaryWriter(str(tmp_path / "a")) as writer:
        writer.add_scalar("plain", math.inf)
        writer.add_scalar("tensor", 0.5, new_style=True)
        writer.add_scalar("double", 0.25, new_style=True, double_precision=True)
    assert curves(f"cp {tmp_path}/a/* {NAME}") == {"plain": [math.inf], "tensor": [0.5], "double": [0.25]}
