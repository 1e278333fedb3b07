"""Existing batch scripts: what their directives become, and how they run."""

from pathlib import Path
from textwrap import dedent

import pytest

from airflow_torchx import Recovery
from airflow_torchx.exceptions import InvalidJob
from tests.launchers.harness import HERE, HOSTILE, build, run

SLURM, LSF = ({"extra": {"scheduler": name}} for name in ("slurm", "lsf"))
WORKSPACE = HERE / "workspace"

TORCHRUN_ON_EACH_NODE = """\
#!/bin/bash
#SBATCH --job-name=train
#SBATCH -N 2
#SBATCH --ntasks-per-node 1   # one torchrun each
#SBATCH --time={minutes}

echo "the script runs"
nodes=( $(scontrol show hostnames "$SLURM_JOB_NODELIST") )
srun torchrun --nnodes ${{#nodes[@]}} --rdzv_backend c10d --rdzv_endpoint "${{nodes[0]}}:{port}" \\
    --rdzv_id "$SLURM_JOB_ID" {program}
"""


def script(*lines):
    return "\n".join(["#!/bin/bash", *lines, "true", ""])


@pytest.mark.parametrize(
    ("lines", "directives"),
    [
        (["#SBATCH -N2 -c 4", "#SBATCH --mem 4G"], ["--nodes=2", "--cpus-per-task=4", "--mem=4G"]),
        (["#SBATCH --comment='a # b' # why", r'#SBATCH -C "x \"y\""'], ["--comment=a # b", '--constraint=x "y"']),
        (["", "# note", "##SBATCH -N 9", "#SBATCH --exclusive"], ["--exclusive"]),
        (["#SBATCH -J a --out=b -e c -D d --export=NONE -QvHt5 --wait"], ["--hold", "--time=5"]),
        (["#SBATCH --wait-all-nodes=1 --time-min=5 --gpus=1"], ["--wait-all-nodes=1", "--time-min=5", "--gpus=1"]),
    ],
)
def test_sbatch_lines_are_read_as_sbatch_reads_them(lines, directives):
    assert list(build(SLURM, script=script(*lines)).directives) == directives


def test_lines_that_sbatch_would_ignore_are_ignored_with_a_warning(caplog):
    assert build(SLURM, script=script(" #SBATCH -N 2", "module load x", "#SBATCH --array=1-2")).directives == ()
    assert [record.args for record in caplog.records] == [(2,), (4,)]


def test_bsub_lines_are_read_as_bsub_reads_them():
    lines = "#BSUB -n4 -x -K", '#BSUB -R "span[ptile=2]" # two hosts', "#BSUB -J train -oo out.%J"
    assert build(LSF, script=script(*lines)).directives == ("-n", "4", "-x", "-R", "span[ptile=2]")


def test_the_tasks_gpu_type_wins():
    cfg = {"gpu_type": "h100"}
    on_slurm = build(SLURM, cfg, script=script("#SBATCH --gres=nvme:1,gpu:a100:2 --gpus-per-task=1"))
    assert on_slurm.directives == ("--gres=nvme:1,gpu:h100:2", "--gpus-per-task=h100:1")
    assert build(LSF, cfg, script=script("#BSUB -gpu num=2:gmodel=a")).directives == ("-gpu", "num=2:gmodel=h100")


@pytest.mark.parametrize(
    ("connection", "line", "complaint"),
    [
        (SLURM, "#SBATCH --array=3-1", "'--array=3-1' is not a list of indices"),
        (SLURM, "#SBATCH -a 1-$N", "is not a list of indices"),
        (SLURM, "#SBATCH --arr 1-9999999999", "over the limit of 10,000 elements"),
        (SLURM, "#SBATCH --exclusive\n#SBATCH hetjob", "'hetjob'"),
        (SLURM, "#SBATCH -M other", "'--clusters=other'"),
        (SLURM, "#SBATCH -d singleton", "singleton.*max_active_tis_per_dag"),
        (SLURM, "#SBATCH --signal=B:SIGQUIT@30", "would not reach the script"),
        (SLURM, "#SBATCH --comment='open", "never closed"),
        (SLURM, "#SBATCH --nodes=2 two of them", "'two' is not an option"),
        (SLURM, "#BSUB -n 2", "for lsf, and the scheduler is slurm"),
        (LSF, "#SBATCH -N 2", "for slurm, and the scheduler is lsf"),
        (LSF, '#BSUB -J "sweep[0-9]"', r"sweep\[0-9\].*index 0"),
        (LSF, "#BSUB -Is", "'-Is' needs a terminal"),
        ({"extra": {"scheduler": "local"}}, "#SBATCH -N 2", "for slurm, and the scheduler is local"),
    ],
)
def test_what_cannot_be_honoured_is_refused_by_name(connection, line, complaint):
    with pytest.raises(InvalidJob, match=complaint):
        build(connection, script=script(line))


@pytest.mark.parametrize(
    ("content", "complaint"),
    [(None, "is not a file"), (b"\x7fELF\0", "not a text file"), (b"#" * (5 << 20), "4 MiB")],
    ids=["missing", "binary", "huge"],
)
def test_a_file_that_is_no_script_is_refused(tmp_path, content, complaint):
    if content:
        (tmp_path / "job.sh").write_bytes(content)
    with pytest.raises(InvalidJob, match=complaint):
        build(SLURM, folder=tmp_path, script="job.sh")


@pytest.mark.parametrize("content", [b"", b" \r\n\n", b"\xef\xbb\xbf", b"#!/bin/bash\n\n"])
def test_an_empty_script_is_refused(tmp_path, content):
    (tmp_path / "job.sh").write_bytes(content)
    with pytest.raises(InvalidJob, match=r"'job.sh' is empty"):
        build(SLURM, folder=tmp_path, script="job.sh")


@pytest.mark.parametrize(("encoding", "newline"), [("utf-8-sig", "\r\n"), ("utf-8", "\r")])
def test_a_script_is_read_as_its_editor_saved_it(tmp_path, encoding, newline):
    (tmp_path / "job.sh").write_text(script("echo é"), encoding=encoding, newline=newline)
    assert build(SLURM, folder=tmp_path, script="job.sh").files["script"] == script("echo é")


def test_a_scripts_own_text_keeps_its_blank_lines_and_carriage_returns():
    text = script("cat <<END", "  ", "50%\r100%", "END")
    assert build(SLURM, script=text).files["script"] == text


def test_a_scripts_path_is_read_as_a_workspaces_is(tmp_path):
    (tmp_path / "job.sh").write_text(script("#SBATCH -N2"))
    assert build(SLURM, script=f"file://{tmp_path}/job.sh").directives == ("--nodes=2",)
    with pytest.raises(InvalidJob, match="is not a file"):
        build(SLURM, folder=tmp_path, script="~no-such-user/job.sh")


@pytest.mark.torch
def test_a_script_with_windows_line_ends_runs_once_and_trains_on_two_nodes(slurm, tmp_path):
    text = TORCHRUN_ON_EACH_NODE.format(minutes=30, port=29601, program="all_reduce.py")
    (tmp_path / "train.sbatch").write_text(text, encoding="utf-8-sig", newline="\r\n")
    pushed = run(slurm.connection, script=tmp_path / "train.sbatch", workspace=WORKSPACE)
    assert (pushed["result"]["total"], len(set(pushed["result"]["hosts"]))) == (3, 2)
    assert pushed["log"].count("the script runs") == 1


@pytest.mark.torch
def test_recovery_reads_a_scripts_time_limit_and_signals_the_ranks_below_its_srun(slurm):
    text = TORCHRUN_ON_EACH_NODE.format(minutes=30, port=29602, program="saver.py")
    recovery = Recovery(time_limit=1, checkpoint_lead=30 * 60 - 45)
    pushed = run(slurm.connection, expected="FAILED", script=text, workspace=WORKSPACE, recovery=recovery)
    assert (pushed["error"]["kind"], pushed["replicas"][0]["exit_code"]) == ("time_limit", 0)
    assert all(f"rank {rank} saved" in pushed["log"] for rank in (0, 1))


def test_an_sbatch_script_keeps_its_folders_files_and_variables_and_the_tasks_cfg_wins(slurm, tmp_path):
    (tmp_path / "run").mkdir()
    (tmp_path / "run/input").write_text("from stdin\n")
    text = """
        #!/bin/bash
        #SBATCH --job-name=mine --partition=scavenge --chdir=run --input=input
        #SBATCH --output=logs/%x-%5j.out --error=logs/%x.err --export=ALL,FIRST=script,SECOND=script
        cat
        echo "$SLURM_SUBMIT_DIR $PWD $SLURM_JOB_PARTITION $FIRST $SECOND $KEY"
        printf '<%s>' "$@"
        echo "it broke" >&2
        exit 7
    """
    task = {"folder": tmp_path, "args": HOSTILE, "env": {"SECOND": "task"}, "secret_env": {"KEY": "hunter2"}}
    pushed = run(slurm.connection, {"partition": "main"}, "FAILED", script=text, **task)
    assert pushed["error"]["message"] == "exited with code 7: it broke"
    printed = f"from stdin\n{tmp_path} {tmp_path}/run main script task ***\n{''.join(f'<{arg}>' for arg in HOSTILE)}"
    assert (tmp_path / f"run/logs/mine-{pushed['scheduler_id']:0>5}.out").read_text() == printed
    assert (tmp_path / "run/logs/mine.err").read_text() == "it broke\n"


@pytest.mark.parametrize("name", ["USR1", "TERM"])
def test_a_scripts_own_warning_signal_reaches_its_trap(slurm, name):
    text = f"""
        #!/bin/bash
        #SBATCH --time=30 --signal=B:{name}@1790
        trap 'echo trapped; exit 3' {name}
        scancel --batch --signal={name} "$SLURM_JOB_ID" &
        sleep 600 & wait $!
    """
    pushed = run(slurm.connection, expected="FAILED", script=text)
    assert "trapped" in pushed["log"]
    assert pushed["error"]["kind"] == "time_limit"


def test_a_bsub_script_runs_once_and_fans_out_by_itself(lsf_lab, tmp_path):
    text = """\
        #BSUB -J mine
        #BSUB -n 2
        #BSUB -R "span[ptile=1]"
        #BSUB -o out.%J
        echo "$LSB_JOBNAME from $LS_SUBCWD"
        blaunch hostname | sort -u | wc -l
    """
    (tmp_path / "job.lsf").write_text(dedent(text), newline="\r\n")
    pushed = run(lsf_lab.connection, folder=tmp_path, script="job.lsf")
    assert pushed["log"] == f"mine from {tmp_path}\n2"
    assert Path(tmp_path, f"out.{pushed['scheduler_id']}").read_text() == f"{pushed['log']}\n"
