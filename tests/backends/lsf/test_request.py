import shlex
from datetime import timedelta

import pytest

from airflow_torchx.exceptions import InvalidJob
from tests.backends.lsf.harness import lsf_client, role, spec


def options_for(*roles, directives=None, **cfg):
    """The bsub command of a dry run, without the name and the report that every job has."""
    words = shlex.split(lsf_client(**cfg).preview(spec(*roles, directives=directives), "key").partition(" <<")[0])
    for flag in ("-J", "-o"):
        del words[words.index(flag) : words.index(flag) + 2]
    return shlex.join(words[1:])


@pytest.mark.parametrize(
    ("roles", "cfg", "expected"),
    [
        ([role()], {}, "-n 1 -R 'span[hosts=1]'"),
        ([role()], {"time": "UNLIMITED", "queue": "short"}, "-q short -n 1 -R 'span[hosts=1]'"),
        ([role(num_replicas=40)], {}, "-n 40"),
        ([role(num_replicas=2)], {"exclusive": True}, "-x -n 2 -R 'span[ptile=1]'"),
        ([role(num_replicas=2, memory=100)], {}, "-n 2 -R 'rusage[mem=100/host] span[ptile=1]'"),
        ([role(cpu=3, memory=1000)], {"memory_scope": "task"}, "-n 3 -R 'rusage[mem=334] span[hosts=1]'"),
        ([role(memory=100)], {"memory_unit": "GB"}, "-n 1 -R 'rusage[mem=0.098/host] span[hosts=1]'"),
        (
            [role(num_replicas=4, cpu=8, gpu=2, memory=1000)],
            {"replicas_per_host": 2, "gpu_type": "H100"},
            "-n 32 -gpu num=4/host:j_exclusive=yes:gmodel=H100 -R 'rusage[mem=2000/host] span[ptile=16]'",
        ),
        (
            [role(name="server"), role(num_replicas=2, cpu=4, gpu=1)],
            {},
            "-n 9 -gpu j_exclusive=yes -R '1*{span[hosts=1]} + 8*{rusage[ngpus_physical=1/host] span[ptile=4]}'",
        ),
        (
            [role(name="server"), role(gpu=2)],
            {"gpu_type": "H100", "bsub_args": "-gpu mode=exclusive_process"},
            "-gpu j_exclusive=yes:mode=exclusive_process -n 2 "
            "-R '1*{span[hosts=1]} + 1*{rusage[ngpus_physical=2/host:gmodel=H100] span[hosts=1]}'",
        ),
        (
            [role()],
            {"lsf_queue": "short", "project": "a b", "time": timedelta(hours=1, seconds=1)},
            "-q short -P 'a b' -W 61 -n 1 -R 'span[hosts=1]'",
        ),
        (
            [role(memory=5, gpu=1)],
            {"bsub_args": ["-R", "a || b", '-R "select[c] rusage[tmp=9]"', "-r", "-gpu", "j_exclusive=no"]},
            "-r -gpu num=1/host:j_exclusive=no -n 1 -R 'select[(a || b) && c] rusage[tmp=9:mem=5/host] span[hosts=1]'",
        ),
    ],
)
def test_the_request(roles, cfg, expected):
    assert options_for(*roles, **cfg) == expected


def test_a_value_may_touch_its_option():
    requirement = "select[mem>1000] rusage[mem=1000]"
    expected = f"-M 1000 -n 1 -R '{requirement} span[hosts=1]'"
    assert options_for(role(), bsub_args=f'-R"{requirement}" -M1000') == expected
    assert options_for(role(), directives=(f"-R{requirement}",)) == f"-R '{requirement}'"


def test_a_scripts_compound_requirement_is_left_alone():
    directives = ("-R", "1*{select[big]} + 4*{span[ptile=2]}")
    assert options_for(role(), directives=directives) == shlex.join(directives)


@pytest.mark.parametrize(
    ("cfg", "words"),
    [
        ({"bsub_args": ["-J", "mine"]}, "holds '-J mine', which the provider must set itself; remove it"),
        ({"bsub_args": ["-K"]}, "holds '-K'"),
        ({"bsub_args": ["-XF"]}, "holds '-XF', which needs a terminal"),
        ({"bsub_args": ["-V"]}, "holds '-V', which keeps the job from running"),
        ({"bsub_args": ["-n", "4"]}, "use cpu and num_replicas"),
        ({"bsub_args": ["-R", "span[hosts=1]"]}, "replicas_per_host"),
        ({"bsub_args": ["-G", "group", "reboot"]}, "'reboot' among the bsub options"),
        ({"bsub_args": "-x true"}, "'true' among the bsub options"),
        ({"bsub_args": "-n4"}, "use cpu and num_replicas"),
        ({"gpu_type": "a:num=8"}, "is not a model"),
        ({"job_root": "/a\n#BSUB -q other"}, "holds a line break"),
        ({"time": "1:30"}, "ambiguous on LSF"),
        ({"memory_unit": "pages"}, "memory_unit"),
        ({"exclusive": True, "replicas_per_host": 2}, "exclusive"),
    ],
)
def test_what_cannot_be_honoured_is_refused(cfg, words):
    with pytest.raises(InvalidJob, match=words):
        options_for(role(), **cfg)
