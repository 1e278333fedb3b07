from datetime import timedelta
from functools import partial
from typing import Annotated, ClassVar

import pytest
from pydantic import Field

from airflow_torchx.exceptions import InvalidJob
from airflow_torchx.models import parsers
from airflow_torchx.models.options import Options
from airflow_torchx.models.validation import Count, Flags, Text, parsed_by


class SiteOptions(Options):
    aliases: ClassVar = {"q": "queue"}
    unsupported: ClassVar = {"cluster_file": "name the dashboard"}

    time: Annotated[timedelta, parsed_by(partial(parsers.time_limit, ambiguous_on="LSF"))] | None = None
    queue: Text | None = None
    mail_user: Text | None = None
    per_host: Count | None = Field(None, ge=1)
    unit: Annotated[str, parsed_by(parsers.choice("KB", "MB"))] = "MB"
    submit_args: Flags = ()


def test_a_subclass_reads_its_fields_as_people_type_them():
    options = SiteOptions.parse(
        {
            "Q": 42,
            "mail-user": " a@b ",
            "per_host": "4",
            "unit": "kb",
            "submit_args": "-R 'select[a && b]'",
            "log_dir": "/logs",
            "exclusive": "True",
            "inherit_env": "HF_HOME;WANDB_*",
            "setup": ["module load cuda", ". env/bin/activate"],
            "grace_period": timedelta(minutes=1),
            "time": "01:30:00",
            "gpu_type": "None",
        }
    )
    assert options.model_dump(exclude_unset=True) == {
        "queue": "42",
        "mail_user": "a@b",
        "per_host": 4,
        "unit": "KB",
        "submit_args": ("-R", "select[a && b]"),
        "job_root": "/logs",
        "exclusive": True,
        "inherit_env": ("HF_HOME", "WANDB_*"),
        "setup": "module load cuda\n. env/bin/activate",
        "grace_period": 60,
        "time": timedelta(minutes=90),
    }


@pytest.mark.parametrize(
    ("cfg", "words"),
    [
        ({"time": "1:30"}, 'cfg["time"]=\'1:30\' is ambiguous on LSF; write "01:30:00"'),
        ({"qeue": "a"}, "cfg[\"qeue\"] is not an option; did you mean 'queue'?"),
        ({"per-host": 0}, 'cfg["per-host"]=0 is not valid: Input should be greater than or equal to 1'),
        ({"leader_port": "70000"}, "is not valid: Input should be less than or equal to 65535"),
        ({"unit": "GB"}, "use one of KB, MB"),
        ({"cluster_file": "a"}, "cannot be honoured; name the dashboard"),
        ({"log_dir": "/a", "job_dir": "/b"}, "are one option, and differ"),
    ],
)
def test_a_wrong_option_is_named_as_its_user_spelled_it(cfg, words):
    with pytest.raises(InvalidJob) as refusal:
        SiteOptions.parse(cfg)
    assert words in str(refusal.value)


def test_setup_is_never_quoted_as_it_may_export_a_token():
    with pytest.raises(InvalidJob, match="NUL") as refusal:
        Options.parse({"setup": "export TOKEN=hunter2\0"})
    assert "hunter2" not in str(refusal.value)


def test_the_lookup_cfg_can_be_read_back_and_updated_keeps_the_rest():
    options = SiteOptions.parse({"jobdir": "/a", "outage_limit": "1m", "queue": "long"}).updated({"queue": "short"})
    assert (options.job_root, options.queue) == ("/a", "short")
    assert SiteOptions.parse(options.lookup_cfg()) == SiteOptions(job_root="/a", outage_limit=60)
