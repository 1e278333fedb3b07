"""A task's own arguments beside the same values in ``default_args``."""

import pytest
from airflow.sdk import DAG

from airflow_torchx.operators.torchx import TorchXOperator
from airflow_torchx.spec.build import entrypoint_role

EIGHT_GPUS = {"task_id": "job", "entrypoint": "true", "resource": "aws_p3.16xlarge"}


def gpus(task):
    return entrypoint_role(task._job_params({}).validated(), None).resource.gpu


@pytest.mark.parametrize(("own", "expected"), [({"gpu": 1}, 1), ({}, 8)])
def test_only_the_tasks_own_size_overrules_its_named_resource(own, expected):
    with DAG("plain", default_args={"gpu": 1}):
        plain = TorchXOperator(**EIGHT_GPUS, **own)
    with DAG("mapped", default_args={"gpu": 1}):
        mapped = TorchXOperator.partial(**EIGHT_GPUS, **own).expand(args=[["a"]])
    assert (gpus(plain), gpus(mapped.unmap({"args": ["a"]}))) == (expected, expected)
