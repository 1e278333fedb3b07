"""Slurm's limits on the number of submitted jobs: which one refused a job, and whether the job can ever be under it."""

import re

#: What sbatch says while the controller's job table is full.
FULL_TABLE = re.compile(
    r"temporarily unable to accept job|job queue full"
    r"|(allocation failure|submission failed): Resource temporarily unavailable"
)
#: For each reason that sbatch gives, which records of ``scontrol show assoc_mgr`` have the limit, and under what name.
_LIMITS = {
    "QOSMaxSubmitJobPerUserLimit": ("qos", "MaxSubmitJobsPU"),
    "MaxSubmitJobsPerAccount": ("qos", "MaxSubmitJobsPA"),
    "QOSGrpSubmitJobsLimit": ("qos", "GrpSubmitJobs"),
    "AssocMaxSubmitJobLimit": ("assoc", "MaxSubmitJobs"),
    "AssocGrpSubmitJobsLimit": ("assoc", "GrpSubmitJobs"),
}


def named_in(output: str) -> str | None:
    """Return the limit for which sbatch refused a job, if that is one on the number of jobs."""
    return next((reason for reason in _LIMITS if reason in output), None)


def records_for(reason: str) -> str:
    return _LIMITS[reason][0]


def never_fits(reason: str, script: str, records: str) -> str | None:
    """Return what is wrong if the limit is too low for the script even with nothing queued. In doubt, return None.

    sbatch does not say whose limit it met. So one that is too low is blamed only if the script names its QOS or
    account, or if no other limit of that kind has a count that could fall.

    :param records: The output of ``scontrol show assoc_mgr``, in which a limit of 5 with 3 in use is ``5(3)``.
    """
    kind, field = _LIMITS[reason]
    jobs, qos, account = _count_jobs(script), _option("qos", script), _option("account", script)
    pairs = {
        record: [(int(limit), int(used)) for limit, used in re.findall(rf"\b{field}=(\d+)\((\d+)\)", record)]
        for record in re.split(r"^(?=QOS=|ClusterName=)", records, flags=re.MULTILINE)
    }
    own = f"QOS={qos}(" if kind == "qos" else f" Account={account} "
    named = [pair for record in pairs if own in record for pair in pairs[record]]
    every = [pair for record in pairs for pair in pairs[record]]
    for found in (named, every):
        low = [limit for limit, _ in found if limit < jobs]
        if low and not any(limit >= jobs and used for limit, used in found):
            remedy = "use another QOS or account" if not max(low) else "submit a smaller array, or use each"
            return f"{reason} allows {max(low)} submitted jobs, and this counts as {jobs}; {remedy}"
    return None


def overfills_table(script: str, config: str) -> str | None:
    """Return what is wrong if an array would not fit even an empty job table.

    :param config: The output of ``scontrol show config``.
    """
    limit, jobs = re.search(r"^MaxJobCount *= *(\d+)", config, re.MULTILINE), _count_jobs(script)
    if limit and jobs >= int(limit[1]):
        return f"its {jobs} elements must be fewer than MaxJobCount={limit[1]}; split it, or use each"
    return None


def _option(name: str, script: str) -> str | None:
    """Return an option's value from a script that ``Request`` wrote, with one long option on each line."""
    values = re.findall(rf"""^#SBATCH ['"]?--{name}=['"]?([^'"\s]+)""", script, re.MULTILINE)
    return values[-1] if values else None


def _count_jobs(script: str) -> int:
    """Return how many jobs a limit counts for the script: one for each element of an array."""
    spans = re.findall(r"(\d+)(?:-(\d+)(?::(\d+))?)?", (_option("array", script) or "0").partition("%")[0])
    return sum(len(range(int(first), int(last or first) + 1, int(step or 1) or 1)) for first, last, step in spans)
