"""What is refused before anything is queued, and what is taken."""

import json
from pathlib import Path

import pytest

from airflow_torchx.exceptions import InvalidJob
from airflow_torchx.launchers import SlurmRay, SlurmTemplate
from airflow_torchx.spec import JobParams, build_spec


def build(hook, **params):
    return build_spec(JobParams(**{"entrypoint": "train", **params}), hook.cluster, folder=None, default_name="job")


@pytest.mark.parametrize(
    ("params", "message"),
    [
        ({"each": "a,b"}, "each is a str; pass a list"),
        ({"each": ""}, "each is a str; pass a list"),
        ({"each": 3}, "each is an int; pass a list"),
        ({"each": {"lr": [1]}}, "each is a dict; pass a list"),
        ({"each": {1, 2}}, r"each is a set; pass sorted"),
        ({"each": range(10**12)}, "over the limit of 100,000 items"),
        ({"each": [1, "x" * 70_000]}, r"each\[1\] is over the limit of 64 KiB"),
        ({"each": ["x" * 60_000] * 600}, "each is over the limit of 32 MiB"),
        ({"each": [1, object()]}, r"each\[1\] is not JSON \(it holds an object\)"),
        ({"each": [float("nan")]}, r"each\[0\] is not JSON"),
        ({"each": ["\ud800"]}, r"each\[0\] is not JSON"),
        ({"each": ["a\0"]}, r"each\[0\] holds a NUL"),
        ({"each": [{"lr": 1}, {"lrr": 2}], "args": ["${item.lr}"]}, r"each\[1\] lacks the key 'lr'.*'lrr'"),
        ({"each": [1], "env": {"A": "${item.lr}"}}, r"each\[0\] is an int, and \$\{item.lr\} needs a dict"),
        ({"args": ["--lr=${item}"]}, r"\$\{item\} has no value without each"),
        ({"env": {"A": "${item.lr}"}}, r"\$\{item.lr\} has no value without each"),
        ({"allow_failures": 1}, "give each too"),
        ({"each": [1], "allow_failures": -1}, "allow_failures=-1"),
        ({"each": [1, 2], "num_replicas": 2, "launcher": "torchrun"}, "Torchrun spans all 2 replicas"),
        ({"each": [1, 2], "num_replicas": 2, "launcher": SlurmRay()}, "SlurmRay spans all 2 replicas"),
        (
            {"each": [1, 2], "num_replicas": 2, "min_replicas": 1, "restart_policy": "HOT_SPARE"},
            "keep only min_replicas",
        ),
        ({"each": [], "entrypoint": None, "component": "utils.echo"}, "each goes with entrypoint"),
        ({"each": []}, "each is empty"),
    ],
)
def test_bad_input_is_refused_with_its_remedy(hook, params, message):
    with pytest.raises(InvalidJob, match=message):
        build(hook, **params)


@pytest.mark.parametrize(
    ("each", "items"),
    [((1, "a"), [1, "a"]), (range(2), [0, 1]), ("[0.1, 'a']", [0.1, "a"]), ([Path("/a"), None], ["/a", None])],
)
def test_a_list_is_taken_as_people_write_it(hook, each, items):
    assert [json.loads(item) for item in build(hook, each=each).each.items] == items


def test_a_shells_own_variable_named_item_needs_no_each(hook):
    assert build(hook, args=["-c", "for item in a b; do echo ${item}; done"]).each is None


@pytest.mark.parametrize(
    "params",
    [{"launcher": "torchrun"}, {"launcher": SlurmTemplate(template_inline="{{ command }}"), "num_replicas": 2}],
)
def test_a_launcher_that_stays_within_a_replica_is_taken(hook, params):
    assert build(hook, each=[1, 2], **params).each


def test_no_replica_is_asked_for_that_would_have_no_item(hook):
    (role,) = build(hook, each=[1, 2], num_replicas=8, min_replicas=4).app.roles
    assert (role.num_replicas, role.min_replicas) == (2, 2)


def test_the_request_counts_the_items_and_does_not_list_them(hook):
    request = hook.dryrun(entrypoint="true", each=range(100_000))
    assert '"items": 100000' in request
    assert len(request) < 5000
