import re

import pytest

from airflow_torchx.exceptions import InvalidJob
from airflow_torchx.spec import JobParams
from airflow_torchx.spec.fallbacks import read_fallbacks


@pytest.mark.parametrize(
    ("value", "words"),
    [
        ({"torchx_conn_id": "ray"}, "write a list of dicts"),
        (["ray"], "fallbacks[0] is"),
        ([{"gpu": 1}, {"conn_id": "ray"}], "fallbacks[1] has the unknown field 'conn_id'; did you mean 'torchx_conn_"),
        ([{"torchx_conn_id": ""}], 'fallbacks[0]["torchx_conn_id"]'),
        ([{"torchx_conn_id": None}], 'fallbacks[0]["torchx_conn_id"]'),
        ([{"cfg": 3}], 'fallbacks[0]["cfg"]'),
        ([{}], "changes nothing"),
        ([{"gpu": 1}] * 21, "keep it to 20"),
    ],
)
def test_a_bad_fallback_is_refused_with_its_place(value, words):
    with pytest.raises(InvalidJob, match=re.escape(words)):
        read_fallbacks(value)


@pytest.mark.parametrize("value", [None, "", "None", [], "[]"])
def test_a_template_may_give_no_fallbacks(value):
    assert read_fallbacks(value) == ()


def test_a_fallback_is_laid_over_the_tasks_own_arguments_and_not_over_the_one_before():
    queue, ray = read_fallbacks("[{'cfg': {'Partition': 'a100', 'qos': None}}, {'torchx_conn_id': 'ray'}]")
    own = "hpc", "slurm", {"partition": "h100", "qos": "high", "time": 5}
    assert queue.cluster_arguments(*own) == ("hpc", "slurm", {"Partition": "a100", "qos": None, "time": 5})
    assert ray.cluster_arguments(*own) == ("ray", None, own[2])


def test_a_named_resource_replaces_the_tasks_sizes():
    smaller, named = read_fallbacks([{"gpu": 2}, {"resource": "gpu.small"}])
    params = JobParams(entrypoint="train", cpu=4, gpu=8)
    assert (smaller.resized(params).cpu, smaller.resized(params).gpu) == (4, 2)
    assert (named.resized(params).gpu, named.resized(params).resource) == (None, "gpu.small")
