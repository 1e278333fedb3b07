"""Finding the rank that failed by itself, in the output of a launcher."""

import pytest

from airflow_torchx.runtime.replica import cause

ECHO = "RuntimeError: [gloo/transport/tcp/pair.cc:547] Connection closed by peer"


def raised(exception, prefix=""):
    lines = "Traceback (most recent call last):", '  File "train.py", line 3, in <module>', "    step()", exception
    return "".join(f"{prefix}{line}\n" for line in lines)


def torchrun(exits, prefix=""):
    first = next(iter(exits))
    text = f"E1225 08:46:21.118000 7 api.py:1002] failed (exitcode: {exits[first]}) local_rank: {first} (pid: 8)\n"
    text += raised("torch.distributed.elastic.multiprocessing.errors.ChildFailedError: ")
    for rank, code in exits.items():
        text += f"[0]:\n  host      : n1\n  rank      : {rank} (local_rank: {rank})\n  exitcode  : {code} (pid: 8)\n"
    return "".join(prefix + line for line in text.splitlines(keepends=True))


def ft_launcher(exits):
    failures = ", ".join(f"{r}: ProcessFailure(local_rank={r}, pid=8, exitcode={code})" for r, code in exits.items())
    return f"[2026-01-01 08:50:42,053] [ERROR] [ft_launcher7@n1] Some rank(s): {{{failures}}}. Agent's exit code = 1\n"


MANY = dict.fromkeys(range(64), 1)
HANG = "[2026-01-01 08:50:41,786] [WARNING] [RankMonServer9@n1:1] Did not get subsequent heartbeat. Waited 4 s.\n"
RESTART = "Worker group UNHEALTHY. 1/1 attempts left; will restart worker group\n"

CASES = {
    "before its echoes": (
        raised("ValueError: x", "[rank5]: ")
        + "".join(raised(ECHO, f"[rank{n}]: ") for n in range(6, 64))
        + torchrun(MANY),
        "ValueError: x",
    ),
    "after an echo": (
        raised(ECHO, "[rank0]: ") + raised("KeyError: 1", "[rank1]: ") + torchrun({0: 1, 1: -15}),
        "KeyError: 1",
    ),
    "the first of two": (raised("A: a", "[rank1]: ") + raised("B: b", "[rank0]: ") + torchrun({0: 1, 1: 1}), "A: a"),
    "line by line": (
        "".join(
            map(
                "".join,
                zip(*(raised(e, f"[rank{n}]: ").splitlines(True) for n, e in enumerate([ECHO, "A: a"])), strict=True),
            )
        )
        + torchrun({0: 1, 1: 1}),
        "A: a",
    ),
    "a crash, not a traceback that was survived": (
        raised("OSError: retrying") + raised(ECHO, "[rank0]: ") + torchrun({0: 1, 1: -11}),
        "rank 1 was killed by SIGSEGV",
    ),
    "an exit with no traceback": (
        "no such data set\n" + raised(ECHO, "[rank0]: ") + torchrun({0: 1, 1: 1}),
        "rank 1 exited with code 1: no such data set",
    ),
    "not one that the launcher had to kill": (torchrun({1: 3, 0: -9}), "rank 1 exited with code 3"),
    "unmarked, under srun --label": (raised("A: a", "1: ") + torchrun({1: 1}, "1: ") + "srun: error: n2\n", "A: a"),
    "a script that failed later": (raised("A: a", "[rank0]: ") + torchrun({0: 1}) + raised("B: b"), "B: b"),
    "an exception group": (
        "  + Exception Group " + raised("ExceptionGroup: two").replace("\n", "\n  | "),
        "ExceptionGroup: two",
    ),
    "ft: the last run's": (
        raised("A: a", "[rank0]: ")
        + RESTART
        + raised("B: b", "[rank1]: ")
        + raised("NVMLError: none")
        + ft_launcher({1: 1}),
        "B: b",
    ),
    "ft: a hang": (
        raised("A: a", "[rank1]: ") + RESTART + HANG + ft_launcher({1: -9, 0: -15}),
        "rank 1 hung. Did not get subsequent heartbeat. Waited 4 s.",
    ),
    "ft: a crash": (raised("NVMLError: none") + ft_launcher({0: -15, 1: -11}), "rank 1 was killed by SIGSEGV"),
}


@pytest.mark.parametrize(("stderr", "message"), CASES.values(), ids=CASES)
def test_the_cause_is_what_the_failing_rank_did(stderr, message):
    error = cause.explain(1, stderr)
    assert error["message"] == message
    assert not cause.is_secondary(error)


@pytest.mark.parametrize(
    "stderr",
    [
        raised(ECHO, "[rank0]: ") + torchrun({0: 1, 1: -15}),
        raised(ECHO) + torchrun({0: 1}),
        "[rank0]: Watchdog caught collective operation timeout\n" + torchrun({0: -6}),
    ],
    ids=["marked", "unmarked", "aborted"],
)
def test_a_replica_whose_ranks_only_lost_their_peer_is_an_echo(stderr):
    assert cause.is_secondary(cause.explain(1, stderr))


def test_a_replica_that_was_stopped_after_a_rank_raised_keeps_that_exception():
    stderr = raised("ValueError: x", "[rank3]: ") + raised(ECHO, "[rank2]: ")
    assert cause.last_traceback(-15, stderr)["message"] == "ValueError: x"


def spanning(lines, prefix=""):
    return raised(lines[0], prefix) + "".join(f"{prefix}{line}\n" for line in lines[1:])


@pytest.mark.parametrize("keys", [1, 500])
@pytest.mark.parametrize(("prefix", "after"), [("", ""), ("", torchrun({0: 1})), ("[rank0]: ", torchrun({0: 1}))])
def test_a_first_line_that_only_announces_the_cause_is_joined_with_the_next(keys, prefix, after):
    lines = ["RuntimeError: Error(s) in loading state_dict for Net:"]
    lines += [f"\tsize mismatch for layers.{number}.weight" for number in range(keys)]
    error = cause.explain(1, spanning(lines, prefix) + after)
    assert error["message"] == f"{lines[0]} size mismatch for layers.0.weight"
    assert error["traceback"].startswith(spanning(lines[:2]).rstrip())
    assert "failed (exitcode" not in error["traceback"]


def test_a_traceback_keeps_the_rest_of_its_own_message_and_no_other_ranks():
    lines = ["torch.distributed.DistBackendError: NCCL error in: NCCLUtils.cpp:77", "", "Duplicate GPU detected"]
    noise = "[rank2]: loss 0.1\n[rank1]:[W1225 08:46:20.1 ProcessGroupNCCL.cpp:1] Warning: not destroyed\n"
    error = cause.explain(1, spanning(lines, "[rank1]: ") + noise + torchrun({1: 1}))
    assert (error["message"], error["traceback"]) == (f"{lines[0]} {lines[2]}", spanning(lines).rstrip())


def test_the_traceback_of_an_exception_group_has_its_members():
    group = "  + Exception Group " + raised("ExceptionGroup: unhandled errors").replace("\n", "\n  | ")
    member = "\n  +-+------ 1 ------\n" + raised("KeyError: 'lr'", "    | ") + "    +------\n"
    assert "KeyError: 'lr'" in cause.explain(1, group + member)["traceback"]


def test_a_traceback_that_was_survived_is_not_the_cause():
    stderr = raised("OSError: retrying") + "step\n  loss 0.1\n" * 50 + "no such data set\n"
    assert cause.explain(1, stderr)["message"] == "exited with code 1: no such data set"


def test_a_hang_counts_as_a_stall():
    assert cause.explain(1, HANG + ft_launcher({1: -9}))["kind"] == "stalled"
