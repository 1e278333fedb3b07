"""One job of one DAG run, as a test sees it: from Airflow, from Slurm, and by the job's own marks."""

import re
from contextlib import suppress
from pathlib import Path
from threading import Lock
from uuid import uuid4

from tests.labs import wait_until
from tests.labs.services import Task

JOB = Path(__file__).with_name("job.sh")
PATIENCE = 400
WAITING = {"blocking": "running", "poke": "running", "deferred": "deferred", "reschedule": "up_for_reschedule"}
#: Airflow's API can fail when two requests are the first to load a DAG.
_ONE_AT_A_TIME = Lock()

#: Runs in place of sbatch. A file in FAULTS that bears a job's name is run once, in place of that job's submission.
SBATCH = """
script=$(cat)
submit() { printf '%s\\n' "$script" | "$REAL" "$@"; }
for fault in FAULTS/*; do
    case $script in *"${fault##*/}"*) mv "$fault" FAULTS/.$$ && . FAULTS/.$$ ;; esac
done
submit "$@"
"""
#: Runs in place of squeue and sacct, and leaves out the jobs that are listed in HIDDEN.
FORGETFUL = """
rows=$("$REAL" "$@") || exit
printf '%s\\n' "$rows" | grep -v -F -f HIDDEN
exit 0
"""


def until(condition, what=""):
    return wait_until(condition, what, timeout=PATIENCE, interval=1)


class WatchedTask(Task):
    """Waiting reads the database and the log files: a dozen tests that poll the API would starve the workers."""

    @property
    def info(self):
        columns = ("state", "try_number", "pid", "start_date")
        # Airflow 3.4 keeps a row for each try, and has another name for the map index.
        index = "coalesce(to_jsonb(ti) ->> 'region_index', to_jsonb(ti) ->> 'map_index')::int"
        rows = self.run.lab.sql(
            f"select {', '.join(columns)} from task_instance ti where (dag_id, run_id, task_id, {index}) = %s"
            " order by try_number desc",
            (self.run.dag_id, self.run.run_id, self.task_id, self.map_index),
        )
        return dict(zip(columns, rows[0], strict=True)) if rows else {}

    def written(self, try_number):
        folder = self.run.lab.state / f"logs/dag_id={self.run.dag_id}/run_id={self.run.run_id}/task_id={self.task_id}"
        folder = folder if self.map_index < 0 else folder / f"map_index={self.map_index}"
        while True:
            with suppress(FileNotFoundError):  # A new trigger renames the log of the one before it.
                return "".join(path.read_text() for path in folder.glob(f"attempt={try_number}.log*"))


class Program:
    """The far side of job.sh."""

    def __init__(self, folder):
        self.folder = folder
        folder.mkdir(parents=True, exist_ok=True)
        (folder / "marks").touch()
        self.print_up_to(1)

    def print_up_to(self, line):
        self._write("lines", line)

    def exit(self, code=0):
        self._write("exit", code)

    @property
    def marks(self):
        return [line.split() for line in (self.folder / "marks").read_text().splitlines()]

    @property
    def runs(self):
        """The checkpoint folder of each run of the program."""
        return [mark[2] for mark in self.marks if mark[0] == "start"]

    def wait_for_run(self, number=1):
        until(lambda: len(self.runs) >= number, f"run {number} of {self.folder}")

    def _write(self, name, value):
        (self.folder / "next").write_text(f"{value}\n")
        (self.folder / "next").rename(self.folder / name)


class Scene(Program):
    def __init__(self, airflow, slurm, root):
        self.airflow, self.slurm, self.root = airflow, slurm, root
        self.name = f"job{uuid4().hex[:8]}"
        self._jobs = {}  # Slurm forgets a job after five minutes.
        super().__init__(root / self.name)

    def trigger(self, variant, mode, conn="slurm", outage_limit=1800):
        conf = {"conn": conn, "job": str(JOB), "name": self.name, "folder": str(self.folder)}
        self.waits_as = WAITING[mode.rpartition("_")[2]]
        with _ONE_AT_A_TIME:
            self.run = self.airflow.trigger(f"{variant}_{mode}", {**conf, "outage_limit": outage_limit})
        self.task = WatchedTask(self.run, "job", 1 if mode.startswith("mapped") else -1)
        return self

    def start(self, variant, mode, **conf):
        """Run a DAG up to where its task is watching the running job."""
        self.trigger(variant, mode, **conf)
        self.wait_until_watched()
        return self

    def wait_until_watched(self, try_number=1, run=1):
        self.wait_for_run(run)
        self.task.wait(self.waits_as, try_number=try_number, timeout=PATIENCE)
        self.wait_for_log("trigger .* starting" if self.waits_as == "deferred" else r"line 1\.", try_number)

    def wait_for_log(self, pattern, try_number=1):
        try:
            until(lambda: re.search(pattern, self.task.written(try_number)), f"{pattern!r} in the log of {self.task}")
        except TimeoutError as error:
            raise TimeoutError(f"{error}. It is {self.task.info}:\n{self.task.written(try_number)[-2000:]}") from None

    def outcome(self, try_number=1):
        return self.task.wait(try_number=try_number, timeout=PATIENCE)

    def shown(self, try_number=1):
        """The numbers of the job's lines in the task log, in their order there."""
        return [int(number) for number in re.findall(r"\[worker/0\] line (\d+)\.", self.task.log(try_number))]

    def jobs(self):
        """The id and state of each Slurm job that the task has submitted, oldest first."""
        for number, state, name in map(str.split, self.slurm.queue("--states=all", fields="%i %T %j")):
            if name.startswith(self.name):
                # A job that sees its key withdrawn before scancel reaches it ends itself, which Slurm calls FAILED.
                withdrawn = Path.home() / f".airflow-torchx/jobs/{name}/withdrawn"
                ended_itself = state == "FAILED" and withdrawn.exists() and withdrawn.read_text() == "cancelled"
                self._jobs[int(number)] = "CANCELLED" if ended_itself else state
        return sorted(self._jobs.items())

    def states(self):
        return [state for _, state in self.jobs()]

    def wait_until_cancelled(self):
        until(lambda: self.states() == ["CANCELLED"], f"{self.name} to be cancelled")

    def delete_task_state(self):
        self.airflow.api("DELETE", f"{self.task.path}/state-store/torchx")

    def spoil_sbatch(self, script):
        (self.root / "faults" / self.name).write_text(script)

    def hide(self, job_id):
        """Have squeue and sacct forget the first job, which runs on."""
        with (self.root / "hidden").open("a") as hidden:
            print(*self.slurm.queue("--states=all", f"--jobs={job_id}", fields="%j"), file=hidden)
