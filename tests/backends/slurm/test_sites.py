"""Jobs on a real Slurm with the settings that sites have."""

import re
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
from torchx.specs import AppState

from airflow_torchx.exceptions import ClusterUnreachable
from tests.bare import client, finish, role, shell, submit, wait_for_line, wait_for_state
from tests.labs import wait_until
from tests.labs.slurm import DEFAULT_VERSION, start_slurm

pytestmark = [pytest.mark.slurm, pytest.mark.slow]

CONF = """
SelectTypeParameters=CR_Core_Memory
EnforcePartLimits=ALL
PartitionName=capped Nodes=ALL MaxMemPerCPU=4000
PartitionName=gpu Nodes=ALL DefCpuPerGPU=8
PartitionName=whole Nodes=ALL OverSubscribe=EXCLUSIVE
"""
# The memory of the replicas' step, on all its hosts together.
STEP_MEMORY = 'scontrol show step "$SLURM_JOB_ID.0" | grep -o "mem=[^,]*"'


@pytest.fixture(scope="module")
def lab():
    """Three nodes, of which n3 has two threads in each core and is alone in the partition "threads"."""
    with start_slurm(accounting=False, conf=CONF) as lab, lab.activated():
        conf = lab.state / "etc/slurm.conf"
        text = re.sub(r"NodeName=n3 .*", r"\g<0> Sockets=1 CoresPerSocket=32 ThreadsPerCore=2", conf.read_text())
        with lab.stopped("n3"), lab.stopped("controller"):
            conf.write_text(f"{text.replace('Nodes=ALL', 'Nodes=n[1-2]')}PartitionName=threads Nodes=n3\n")
        wait_until(lambda: set(lab.run("sinfo", "-h", "-o", "%t").split()) == {"idle"}, "the nodes to register")
        yield lab


@pytest.fixture
def site(lab):
    yield lab
    lab.cancel_all()


def megabytes(text):
    number, unit = re.search(r"mem=([\d.]+)([MG])", text).groups()
    return round(float(number) * {"M": 1, "G": 1024}[unit])


def shown(lab, job):
    return lab.run("scontrol", "show", "job", job.status().scheduler_id)


@pytest.mark.each_slurm
@pytest.mark.parametrize(
    ("partition", "size"),
    [
        ("capped", {"cpu": 2, "memMB": 32768}),
        ("capped", {"cpu": 2, "memMB": 32000, "replicas": 2}),
        ("gpu", {"gpu": 1, "memMB": 16384}),
        ("gpu", {"gpu": 1, "memMB": 16384, "replicas": 2}),
        ("whole", {"cpu": 2, "memMB": 16384}),
        ("whole", {"cpu": 2, "memMB": 102400, "replicas": 4}),
        ("threads", {"cpu": 1, "memMB": 16384}),
        ("threads", {"cpu": 1, "memMB": 16384, "replicas": 3}),
    ],
    ids=str,
)
def test_replicas_get_the_memory_that_they_ask_for(site, partition, size):
    job, status = finish(client("slurm", partition=partition), shell(STEP_MEMORY, **size))
    assert status.state == AppState.SUCCEEDED, status.error
    allocated = re.findall(r"TRES=cpu.*", shown(site, job))[-1]
    assert megabytes(allocated) == megabytes(next(job.logs())) == size["memMB"] * size.get("replicas", 1)


@pytest.mark.parametrize("fewer_cpus", ["--cpus-per-gpu=2", "--tres-per-task=cpu=2"])
def test_sbatch_args_that_take_cpus_away_take_no_memory_away(site, fewer_cpus):
    job, status = finish(
        client("slurm", sbatch_args=fewer_cpus), shell(STEP_MEMORY, cpu=8, gpu=1, memMB=32000, replicas=2)
    )
    assert (status.error, megabytes(next(job.logs()))) == (None, 64000)


@pytest.mark.parametrize("demanded", ["--mem", "--mem[a-z-]*=[0-9]{4}"], ids=["any", "a gigabyte"])
def test_a_site_that_demands_a_memory_option_and_adds_cpus_gives_no_more_memory(site, demanded):
    rule = f"""script=$(cat)
        grep -qE -e '{demanded}' <<<"$script" || {{ echo "sbatch: error: Ask for memory." >&2; exit 1; }}
        "$REAL" "$@" <<<"$script"
    """
    with site.wrapped("sbatch", rule):
        job, status = finish(client("slurm", partition="gpu"), shell(STEP_MEMORY, gpu=1, memMB=4000, replicas=2))
    assert (status.error, megabytes(next(job.logs()))) == (None, 8000)


def test_gpu_replicas_that_are_submitted_during_maintenance_get_no_more_memory(site):
    site.run("scontrol", "update", "nodename=n[1-2]", "state=drain", "reason=maintenance")
    try:
        job = submit(client("slurm", partition="gpu"), shell(STEP_MEMORY, gpu=2, memMB=4000, replicas=2))
    finally:
        site.run("scontrol", "update", "nodename=n[1-2]", "state=resume")
    assert (job.wait(120).error, megabytes(next(job.logs()))) == (None, 8000)


def test_a_site_that_adds_no_cpus_is_left_to_place_the_replicas(site):
    job = submit(client("slurm", sbatch_args="--hold"), role("true", cpu=2, memMB=1000, replicas=3))
    assert {"MinMemoryCPU=500M", "NtasksPerN:B:S:C=0:0:*:*"} <= set(shown(site, job).split())


def test_a_site_that_takes_no_memory_by_the_host_is_asked_by_the_cpu(site):
    rule = """script=$(cat)
        case $script in *--mem=*) echo "sbatch: error: Use --mem-per-cpu." >&2; exit 1;; esac
        "$REAL" "$@" <<<"$script"
    """
    with site.wrapped("sbatch", rule):
        job = submit(client("slurm", sbatch_args="--hold"), role("true", cpu=2, memMB=1000))
    assert "MinMemoryCPU=500M" in shown(site, job)
    assert "#SBATCH --mem-per-cpu=500M" in Path(job.status().job_dir, "request.txt").read_text()


@pytest.mark.parametrize(
    ("sbatch_args", "size", "seen"),
    [
        ("--mem 3G", {"memMB": 100, "replicas": 2}, "mem=3G 1 none"),
        ("--mem-per-c=1G -c3", {"memMB": 100, "cpu": 2}, "mem=3G 3 none"),
        ("--cpus-per-gpu=3 --gpus=2", {"memMB": 3072, "cpu": 1, "gpu": 1}, "mem=3G 6 0,1"),
    ],
)
def test_the_users_options_win_over_those_that_sbatch_refuses_beside_them(site, sbatch_args, size, seen):
    cpus = 'scontrol show step "$SLURM_JOB_ID.0" | grep -oP " CPUs=\\K\\d+"'
    report = f'echo $({STEP_MEMORY}) $(($({cpus}) / {size.get("replicas", 1)})) "${{CUDA_VISIBLE_DEVICES:-none}}"'
    job, status = finish(client("slurm", sbatch_args=sbatch_args), shell(report, **size))
    assert (status.error, list(job.logs(None, 0))) == (None, [seen])


def test_no_time_limit_is_slurms_own(site):
    job = submit(client("slurm", time="unlimited", sbatch_args="--hold"), role("true"))
    assert "TimeLimit=UNLIMITED" in shown(site, job)


@pytest.mark.each_slurm
def test_gpu_replicas_on_one_host_may_reach_each_others_gpus(site):
    """The lab has no cgroups, so this shows what srun was told, and that each replica still has its own GPUs."""
    job = submit(client("slurm"), shell("echo gpus $CUDA_VISIBLE_DEVICES; exec sleep 600", replicas=2, gpu=2))
    for replica in range(2):
        wait_for_line(job, "gpus", replica=replica)
    assert sorted(next(job.logs(None, replica)) for replica in range(2)) == ["gpus 0,1", "gpus 2,3"]
    sruns = [line for line in site.inside("ps", "-eww", "-o", "args").splitlines() if job.status().job_dir in line]
    assert any("--gres-flags=allow-task-sharing" in line for line in sruns) == (DEFAULT_VERSION != "22.05")


@pytest.mark.each_slurm
def test_a_renamed_job_is_followed_and_cancelled(site):
    running = submit(client("slurm", grace_period=2), role("sleep", "600"))
    pending = submit(client("slurm", sbatch_args="--hold"), role("true"))
    wait_for_state(running, "RUNNING")
    for job in (running, pending):
        site.run("scontrol", "update", f"job={job.status().scheduler_id}", "name=some|other")
    assert (running.status().state, pending.status().state) == (AppState.RUNNING, AppState.PENDING)
    for job in (running, pending):
        job.cancel()
        assert job.status().state == AppState.CANCELLED
    assert site.queue() == []


def test_a_job_that_is_submitted_from_our_jobs_folder_is_not_cancelled_with_it(site):
    ours = submit(client("slurm", sbatch_args="--hold"), role("true"))
    site.run("sbatch", "--hold", "--job-name=my-eval", f"--chdir={ours.status().job_dir}", "--wrap=true")
    ours.cancel()
    assert (ours.status().state, site.queue(fields="%j")) == (AppState.CANCELLED, ["my-eval"])


def test_a_job_that_the_site_renames_is_not_submitted_twice_when_sbatch_times_out(site):
    with site.wrapped("sbatch", '"$REAL" --job-name=theirs "$@" >/dev/null; echo "Socket timed out" >&2; exit 1'):
        job = submit(client("slurm", sbatch_args="--hold", outage_limit=30), role("true"))
    assert site.queue(fields="%i %j") == [f"{job.status().scheduler_id} theirs"]


def test_a_drained_partition_is_waited_for(site, caplog):
    site.run("scontrol", "update", "partition=scavenge", "state=drain")
    with ThreadPoolExecutor() as pool:
        ending = pool.submit(finish, client("slurm", partition="scavenge", outage_limit=120), role("true"))
        wait_until(lambda: "Required partition not available" in caplog.text or ending.done(), "the first refusal")
        site.run("scontrol", "update", "partition=scavenge", "state=up")
    assert ending.result()[1].state == AppState.SUCCEEDED


@pytest.mark.parametrize(
    "complaint",
    [
        "error: Batch job submission failed: Rate limit exceeded, please retry later",
        "fatal: Could not establish a configuration source",
    ],
)
def test_a_passing_refusal_is_an_outage(site, complaint):
    """Slurm never limits root's rate, and the lab is not configless. The words are those of Slurm's source."""
    with (
        site.wrapped("sbatch", f"echo 'sbatch: {complaint}' >&2; exit 1"),
        pytest.raises(ClusterUnreachable, match="outage_limit"),
    ):
        submit(client("slurm", outage_limit=0.1), role("true"))
