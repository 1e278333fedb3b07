"""Telling a limit that a job can never be under from one whose count will fall. The records are Slurm 24.11's, cut."""

import pytest

from airflow_torchx.backends.slurm import limits

RECORDS = """Current Association Manager state

QOS Records

QOS=closed(3)
    GrpJobs=N(0) GrpJobsAccrue=N(0) GrpSubmitJobs=N(0) GrpWall=N(0.00)
    User Limits
      root(0)
        MaxJobsPU=N(0) MaxJobsAccruePU=N(0) MaxSubmitJobsPU=0(0)
QOS=five(2)
    GrpJobs=N(1) GrpJobsAccrue=N(0) GrpSubmitJobs=N(4) GrpWall=N(0.00)
    User Limits
      root(0)
        MaxJobsPU=N(1) MaxJobsAccruePU=N(0) MaxSubmitJobsPU=5(4)
"""


@pytest.mark.parametrize(
    ("options", "records", "words"),
    [
        ("--qos=five", RECORDS, None),
        ("--qos=closed", RECORDS, "allows 0 submitted jobs"),
        ("", RECORDS, None),
        ("", RECORDS.replace("5(4)", "5(0)"), "allows 0 submitted jobs"),
        ("--qos=closed", "", None),
        ("--qos=five --array=1-9:2%2", RECORDS, None),
        ("--qos=five --array=0-3,7,9%2", RECORDS, "allows 5 submitted jobs, and this counts as 6"),
    ],
    ids=["full", "closed", "either", "nothing counts", "hidden", "an array that fits", "one that does not"],
)
def test_a_job_is_refused_only_if_no_wait_can_help(options, records, words):
    script = "".join(f"#SBATCH {option}\n" for option in options.split())
    problem = limits.never_fits("QOSMaxSubmitJobPerUserLimit", script, records)
    assert words in problem if words else problem is None
