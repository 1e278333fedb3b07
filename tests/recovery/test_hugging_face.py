"""Hugging Face's Trainer, unchanged, on a Slurm whose time limit is shorter than the training."""

import re
from pathlib import Path

import pytest

from tests.labs.slurm import start_slurm

DAG = """
from airflow.sdk import DAG
from airflow_torchx import Recovery
from airflow_torchx.operators import TorchXOperator

with DAG("long_run"):
    TorchXOperator(
        task_id="train", torchx_conn_id="cluster", entrypoint="python", args=["train.py"], workspace="code",
        cfg={"time": "00:02:00"}, recovery=Recovery(time_limit=3),
    )
"""


@pytest.mark.slurm
@pytest.mark.torch
def test_the_trainer_crosses_two_time_limits_and_ends_at_its_last_step(dag_test):
    files = {"code/train.py": Path(__file__).with_name("hugging_face.py").read_text()}
    with start_slurm(nodes=1, accounting=False) as lab:
        env = {**lab.env, "HF_HUB_OFFLINE": "1"}
        train = dag_test(DAG, files=files, connections={"cluster": lab.connection}, env=env)["train"]
    assert (train.state, train.tries, train.xcom["result"]) == ("success", 1, {"step": 500}), train.log
    assert [attempt["kind"] for attempt in train.xcom["attempts"]] == ["time_limit", "time_limit", None]
    first, second = map(int, re.findall(r"\[worker/0\] Starting from \S+checkpoint-(\d+)", train.log))
    assert 0 < first < second < 500
