import math

import pytest
from torchx.specs import AppState

from airflow_torchx.backends.lsf import parsing

EMPTY = '{\n\t"COMMAND":\t"bjobs",\n\t"JOBS":\t0,\n\t"RECORDS":\t[]\n}'


def history(*events, job="7", name="Exited with exit code 9"):
    """``bhist -l`` for a job whose own text looks like an ending."""
    lines = [
        f"Job <{job}>, Job Name <{name}>, User <ann>, Command <echo TERM_OWNER>",
        "Fri Dec  4 08:25:10: Submitted from host <login>, CWD </requeue/TERM_PREEMPT>;",
        *(f"Fri Dec  4 08:25:12 2026: {event};" for event in events),
    ]
    wrapped = (("\n" + " " * 21).join(line[at : at + 41] for at in range(0, len(line), 41)) for line in lines)
    return "\n" + "\n".join(wrapped) + "\n\nSummary of time in seconds spent in various states\n"


@pytest.mark.parametrize(
    ("states", "expected"),
    [
        ("PEND PSUSP WAIT PROV", AppState.PENDING),
        ("RUN USUSP SSUSP", AppState.RUNNING),
        ("DONE PDONE", AppState.SUCCEEDED),
        ("EXIT ZOMBI", AppState.FAILED),
        ("UNKWN NOVEL", AppState.UNKNOWN),
    ],
)
def test_states(states, expected):
    for state in states.split():
        text = f'{{"COMMAND":"bjobs","RECORDS":[{{"JOBID":"3","STAT":"{state}","JOB_NAME":"a\tb"}}]}}'
        ((name, word),) = parsing.bjobs(f"Notice {{1}}\n{text}\nGoodbye")
        assert (name, word.scheduler_id, word.state) == ("a\tb", "3", expected)
        assert bool(word.settle) == (expected == AppState.FAILED)


@pytest.mark.parametrize(
    ("stdout", "stderr", "expected"),
    [
        (EMPTY, "", []),
        ("\n", "", []),
        ("", "No unfinished job found", []),
        (EMPTY, "Job <nope> is not found", []),
        ('{"COMMAND":"bjobs","JOBS":1,"RECORDS":[{"JOBID":"999","ERROR":"Job <999> is not found"}]}', "", []),
        (EMPTY, "Connection refused by server", None),
        (EMPTY, "Der Cluster schläft", None),
        ("LSF is processing your request. Please wait ...", "", None),
        (EMPTY[:-5], "", None),
    ],
)
def test_no_jobs_is_told_from_no_answer(stdout, stderr, expected):
    assert (parsing.bjobs(stdout) if parsing.bjobs_answered(stdout, stderr) else None) == expected


@pytest.mark.parametrize(
    ("kind", "reasons"),
    [
        ("cancelled", "OWNER FORCE_OWNER ADMIN FORCE_ADMIN BUCKET_KILL"),
        ("time_limit", "RUNLIMIT CPULIMIT DEADLINE"),
        ("out_of_memory", "MEMLIMIT SWAP"),
        ("application", "THREADLIMIT PROCESSLIMIT"),
        ("preempted", "PREEMPT WINDOW LOAD RC_RECLAIM MC_RECALL REQUEUE_OWNER"),
        ("node_failure", "ZOMBIE REMOVE_HUNG_JOB PRE_EXEC_FAIL CSM_ALLOC"),
        (None, "UNKNOWN EXTERNAL_SIGNAL NOVEL"),
    ],
)
def test_termination_reasons(kind, reasons):
    for reason in reasons.split():
        word = parsing.bhist(history("Exited by signal 9. The CPU", f"Completed <exit>; TERM_{reason}: why"))["7"]
        assert (word.kind, word.exit_code, word.reason) == (kind, 137, f"why (LSF says TERM_{reason})")


REQUEUED = ("Signal <REQUEUE_PEND> requested by user", "Exited with exit code 130.", "Pending: Job has been requeued")


@pytest.mark.parametrize(
    ("events", "expected"),
    [
        ((), ("UNKNOWN", None, None)),
        (("Dispatched to <a>", "Done successfully.", "Post job process failed"), ("SUCCEEDED", None, None)),
        (("Dispatched to <a>", "Exited with exit code 140."), ("FAILED", None, 140)),
        (("Signal <KILL> requested by user or administrator <ann>", "Exited"), ("CANCELLED", "cancelled", None)),
        (REQUEUED, ("UNKNOWN", None, None)),
        ((*REQUEUED, "Dispatched to <a>", "Exited with exit code 3."), ("FAILED", None, 3)),
        (("Unknown; unable to reach the execution host", "Exited"), ("FAILED", "node_failure", None)),
        (("Unknown; unable to reach the execution host", "Running", "Exited"), ("FAILED", None, None)),
    ],
)
def test_only_the_last_run_in_a_history_counts(events, expected):
    word = parsing.bhist(history(*events))["7"]
    assert (word.state.name, word.kind, word.exit_code) == expected


def test_an_array_is_done_only_if_every_element_is():
    endings = ("Done successfully.", "Exited with exit code 2.", "Done successfully.")
    text = "".join(history(ending, job=f"7[{index}]") for index, ending in enumerate(endings, 1))
    assert parsing.bhist(text)["7"].exit_code == 2


def test_an_older_job_of_the_same_id_does_not_speak_for_ours():
    older = history("Exited with exit code 130.", "Completed <exit>; TERM_OWNER: why")
    ours = history("Exited with exit code 140.", "Completed <exit>; TERM_RUNLIMIT: why", name="train-tx" + "0" * 20)
    names = {"7": "train-tx" + "0" * 20}
    assert parsing.bhist(older + ours, names)["7"].kind == "time_limit"
    assert parsing.bhist(older, names) == {}


def test_hosts_count_while_they_are_only_full():
    text = """HOST_NAME  STATUS       JL/U    MAX  NJOBS    RUN  SSUSP  USUSP    RSV
a-1.site   ok              -     32      0      0      0      0      0
b          closed_Full     4      8      8      8      0      0      0
c          closed_Adm      -     32      0      0      0      0      0
d          unavail         -      1      0      0      0      0      0
e          ok              -      -      0      0      0      0      0
"""
    assert parsing.bhosts(text) == {"a-1.site": 32, "b": 8, "c": 0, "d": 0, "e": math.inf}


def test_a_queues_hosts_lose_their_preferences():
    text = "QUEUE: a\nHOSTS:  all\n\nQUEUE: b\n  -- This is the default queue.\nHOSTS:  rack1/+2 n7+1 ~n8 \n"
    assert parsing.queue_hosts(text) == ["rack1", "n7"]
    assert parsing.queue_hosts("QUEUE: a\nHOSTS:  all hosts used by the LSF Batch system\n") == []
