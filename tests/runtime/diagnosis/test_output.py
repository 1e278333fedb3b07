"""The cause and the kind that are read from what a failed program printed."""

import pytest
from hypothesis import given
from hypothesis import strategies as st

from airflow_torchx.runtime.replica import cause
from tests.runtime.failures import development

ECC = "RuntimeError: CUDA error: uncorrectable ECC error encountered"
STALE = "OSError: [Errno 116] Stale file handle: '/data/a'"
TIMEOUT = "[E ProcessGroupNCCL.cpp:607] [Rank 1] Watchdog caught collective operation timeout: WorkNCCL(SeqNum=8)\n"
RETRIES = "n1:7:8 [0] net_ib.cc:1 NCCL WARN NET/IB : Got completion from peer 10.0.0.2<1> with error 12, opcode 0\n"
NO_CARD = "n1:7:8 [0] ibvwrap.cc:1 NCCL WARN Call to ibv_open_device failed\n"
XID = "[12.3] NVRM: Xid (PCI:0000:3b:00): 79, pid=1, GPU has fallen off the bus.\n"
HANDLING = "\nDuring handling of the above exception, another exception occurred:\n\n"
CAUSED = "\nThe above exception was the direct cause of the following exception:\n\n"


def raised(exception, prefix=""):
    lines = "Traceback (most recent call last):", '  File "train.py", line 3, in <module>', "    step()", exception
    return "".join(f"{prefix}{line}\n" for line in lines)


@pytest.mark.parametrize("failure", development(), ids=lambda failure: failure.name)
def test_the_corpus(failure):
    error = cause.explain(failure.exit_code, failure.stderr, failure.stdout, has_gpu=failure.gpus > 0)
    assert failure.line in error["message"]
    assert error["kind"] == failure.kind


MESSAGES = {
    "Node.js": (
        "/a/x.js:3\n  rows.map(f)\n       ^\n\nTypeError: rows is null\n    at main (/a/x.js:3:8)\n\nNode.js v20.1.0\n",
        "TypeError: rows is null",
    ),
    "Go": (
        "panic: runtime error: index out of range [3]\n\ngoroutine 1 [running]:\nmain.main()\n\t/a/x.go:8 +0x1d\n"
        "exit status 2\n",
        "panic: runtime error: index out of range [3]",
    ),
    "Ruby": ("x.rb:3:in `/': divided by 0 (ZeroDivisionError)\n\tfrom x.rb:3:in `<main>'\n", "(ZeroDivisionError)"),
    "Lua": (
        "luajit: x.lua:4: attempt to index a nil value\nstack traceback:\n\tx.lua:4: in main chunk\n\t[C]: at 0x0040\n",
        "attempt to index a nil value",
    ),
    "Perl": (
        "Can't locate Foo.pm in @INC at x.pl line 2.\nBEGIN failed--compilation aborted at x.pl line 2.\n",
        "line 2.",
    ),
    "R, over two lines": (
        "Error in file(file, 'rt') : \n  cannot open the connection\nCalls: read.csv -> file\nExecution halted\n",
        "Error in file(file, 'rt') : cannot open the connection",
    ),
    "R's rlang": (
        "Error in `mutate()`:\ni In argument: `y = z`.\nCaused by error:\n! object 'z' not found\nBacktrace:\n"
        "  1. +-dplyr::mutate(d, y = z)\n  2. \\-rlang::abort(message)\nExecution halted\n",
        "(caused by object 'z' not found)",
    ),
    "Rust's anyhow": (
        "Error: no model\n\nCaused by:\n    0: reading a.bin\n    1: bad magic\n",
        "(caused by bad magic)",
    ),
    "Rust's threads": (
        "thread '<unnamed>' panicked at a.rs:2:5:\nno rows\nthread 'main' panicked at a.rs:9:1:\n"
        "called `Result::unwrap()` on an `Err` value: Any { .. }\n",
        "no rows",
    ),
    "the linker": (
        "/usr/bin/ld: a.o: in function `main':\na.c:(.text+0x5): undefined reference to `fit'\n"
        "collect2: error: ld returned 1 exit status\n",
        "undefined reference to `fit'",
    ),
    "a syntax error": ('  File "x.py", line 1\n    def (:\n        ^\nSyntaxError: invalid syntax\n', "invalid syntax"),
    "a compiler below Python": (
        'k.cu(4): error: identifier "x" is undefined\nk.cu(9): error: expected a ";"\nninja: build stopped.\n'
        + raised("subprocess.CalledProcessError: Command '['ninja']' returned non-zero exit status 1.")
        + CAUSED
        + raised("RuntimeError: Error building extension 'k'"),
        'identifier "x" is undefined',
    ),
    "glog": (
        "F0102 10:00:00.1 7 net.cc:8] Check failed: n > 0\n*** Check failure stack trace: ***\n    @ 0x7f f()\n",
        "Check failed: n > 0",
    ),
    "MPICH": (
        "the grid has no cells\n\n" + "=" * 80 + "\n=   BAD TERMINATION\n"
        "=   EXIT CODE: 9\n" + "=" * 80 + "\nYOUR APPLICATION TERMINATED WITH THE EXIT STRING: Killed (signal 9)\n"
        "This typically refers to a problem with your application.\n"
        "Please see the FAQ page for debugging suggestions\n",
        "the grid has no cells",
    ),
    "MPI_Abort": (
        "the grid has no cells\n"
        "Abort(1) on node 0 (rank 0 in comm 0): application called MPI_Abort(MPI_COMM_WORLD, 1)\n",
        "the grid has no cells",
    ),
    "a step's plain words": ("the grid has no cells\nsrun: error: n1: task 0: Exited with exit code 1\n", "no cells"),
    "a step's program is missing": (
        "slurmstepd: error: execve(): fit: No such file or directory\n"
        "srun: error: n1: task 0: Exited with exit code 2\n",
        "fit: No such file or directory",
    ),
    "a wrapper's last words": (raised("KeyError: 'lr'") + "ERROR: Training failed\n", "KeyError: 'lr'"),
    "plain words and a wrapper's": ("the grid has no cells\nJob failed with exit code 1\n", "the grid has no cells"),
    "plain words below accelerate": (
        "the grid has no cells\n"
        + raised("subprocess.CalledProcessError: Command 'x' returned non-zero exit status 1."),
        "the grid has no cells",
    ),
    "a thread that dies at exit": (
        raised("KeyError: 'lr'") + "Exception in thread Thread-2:\n" + raised("OSError: handle is closed"),
        "KeyError: 'lr'",
    ),
    "a handler at exit": (
        raised("KeyError: 'lr'") + "Exception ignored in atexit callback: <f>\n" + raised("OSError: closed"),
        "KeyError: 'lr'",
    ),
    "a pool": (
        'multiprocessing.pool.RemoteTraceback: \n"""\n'
        + raised("KeyError: 1")
        + '"""\n'
        + CAUSED
        + raised("KeyError: 1"),
        "KeyError: 1",
    ),
    "a logger's prefix": (
        raised("ValueError: too long", "ERROR 05-01 12:00:01 [core.py:400] ")
        + raised("RuntimeError: Engine core initialization failed. See root cause above."),
        "ValueError: too long",
    ),
    "a header behind a progress bar": (
        " 5%|#  | 5/99 [00:01, 4it/s]" + raised("KeyError: 2", "[rank0]: "),
        "KeyError: 2",
    ),
    "Horovod's prefix": (raised("KeyError: 2", "[1,3]<stderr>:"), "KeyError: 2"),
    "clean-up that finds the peers gone": (
        raised("KeyError: 2") + HANDLING + raised("RuntimeError: Connection closed by peer"),
        "KeyError: 2",
    ),
    "clean-up that complains": (raised("KeyError: 2") + "Stopped at step 5\nSaving failed to start\n", "KeyError: 2"),
    "a sanitizer": ("==7==ERROR: AddressSanitizer: overflow\n    #0 0x4 in main a.c:3\n==7==ABORTING\n", "overflow"),
    "Maven": ("[ERROR] No data\n[ERROR] \n[ERROR] Re-run Maven using the -X switch.\n", "No data"),
    "pytest": (
        "E   assert 1 == 2\nFAILED t.py::test_a - assert 1 == 2\n===== 1 failed, 3 passed in 0.12s =====\n",
        "assert 1 == 2",
    ),
    "an exception that names a level": (raised("ValueError: INFO is no level"), "ValueError: INFO is no level"),
}


@pytest.mark.parametrize(("stderr", "words"), MESSAGES.values(), ids=MESSAGES)
def test_the_cause_is_the_error_and_not_what_follows_it(stderr, words):
    error = cause.explain(1, stderr)
    assert error["message"].partition("; then ")[0].endswith(words)
    assert error["kind"] == "application"
    assert not cause.is_secondary(error)


BUGS = {
    "retried, then plain words": (1, raised(STALE) + "Retrying in 1 s\nthe data set is empty\n", ""),
    "logged, then plain words": (1, raised(STALE) + "the data set is empty\n", ""),
    "logged, then an error": (2, raised(STALE) + "fit: error: no such model\n", ""),
    "logged, then work": (1, raised(STALE) + "step 5 loss 0.2\n", ""),
    "logged, then work and a crash": (-11, raised(STALE) + "step 5 loss 0.2\n", ""),
    "logged, then a bug": (1, raised(ECC) + raised("KeyError: 1"), ""),
    "logged, then killed": (-9, raised(STALE), ""),
    "a warning, then a crash": (-11, "WARNING: Stale file handle, using the cache\n", ""),
    "a tool's complaint, then plain words": (1, "cp: x: Stale file handle\nthe data set is empty\n", ""),
    "a bug in the handler": (1, raised(STALE) + HANDLING + raised("NameError: name 'log' is not defined"), ""),
    "a wrong setting in the handler": (1, raised(STALE) + HANDLING + raised("ValueError: no such split"), ""),
    "ignored at exit": (1, "the data set is empty\nException ignored in: <f>\n" + raised(STALE), ""),
    "in a thread": (1, "Exception in thread Thread-1:\n" + raised(STALE) + raised("KeyError: 1"), ""),
    "sockets in place of a card, then a hang": (-6, TIMEOUT, NO_CARD + "step 5 loss 0.2\n"),
    "sockets in place of a card, then a silent exit": (
        1,
        "",
        NO_CARD + "n1:7:8 [0] NCCL INFO NET/Socket : Using eth0\n",
    ),
    "on stdout, then plain words": (1, "the data set is empty\n", "cp: x: Stale file handle\n"),
    "on stdout, then an error": (1, "no such data set\n", "ERROR: 503 Server Error: for url x\n"),
    "a peer's bug": (1, raised("KeyError: 1") + RETRIES, ""),
    "nvidia-smi's table": (1, "", "| GPU  Name | Bus-Id | Volatile Uncorr. ECC |\n    Uncorrectable ECC errors : 0\n"),
    "a quoted text": (1, raised("KeyError: 'GPU is lost'"), ""),
    "an assertion's text": (1, raised("AssertionError: expected 'Stale file handle' in the log"), ""),
    "a shell's trace": (1, "+ grep -q 'fallen off the bus' dmesg.txt\n", ""),
    "a server of its own": (1, raised("HTTPError: 503 Server Error: Unavailable for url: http://localhost:80/v1"), ""),
    "a server of its own, in Go": (1, 'Error: Post "http://0.0.0.0:80/v1": 502 Bad Gateway\n', ""),
    "a missing file in the handler": (1, raised(STALE) + HANDLING + raised("FileNotFoundError: 'copy.json'"), ""),
    "a bug, then a finally block": (1, raised("ZeroDivisionError: division by zero") + HANDLING + raised(STALE), ""),
    "a bug, then the next command": (1, raised("KeyError: 1") + raised(STALE), ""),
    "a crash, then the next command": (1, "a.sh: line 4: 7 Segmentation fault ./fit\ncp: x: Stale file handle\n", ""),
    "logged, then a crash": (-11, raised(STALE), ""),
    "sockets in place of a card, then a crash": (-11, "", NO_CARD),
    "a card that a limit keeps shut": (1, f"{NO_CARD.strip()} with error Too many open files\n", ""),
    "in a thread, then a silent exit": (3, "Exception in thread Thread-1:\n" + raised(STALE), ""),
    "a logger's trouble": (1, "wandb: ERROR Error while calling W&B API: 502 Bad Gateway\n", ""),
    "an old line of dmesg": (1, "", f"{XID}starting\nthe data set is empty\n"),
    "dmesg at exit": (2, "the data set is empty\n", XID),
    "a clean bill of health": (1, "", "No uncorrectable ECC error detected\n"),
    "a value": (1, raised("ValueError: could not convert string to float: 'GPU is lost'"), ""),
    "a command": (1, raised("CalledProcessError: Command 'grep \"off the bus|GPU is lost\"' returned 1."), ""),
    "an import": (1, raised("ImportError: cannot import name 'NVMLError_GpuIsLost' from 'pynvml'"), ""),
    "an attribute": (1, raised("AttributeError: module 'torch' has no attribute 'OutOfMemoryError'"), ""),
    "source code": (2, 'a.cu(3): error: identifier "cudaErrorNvlinkUncorrectable" is undefined\n', ""),
    "a failed test": (1, "", f"FAILED t.py::test_a - {ECC}\n"),
    "logged, then a child's crash": (1, raised(STALE) + raised("OSError: worker killed by signal: Killed."), ""),
    "logged, then a step's crash": (139, f"{STALE}\nsrun: error: n1: task 0: Segmentation fault\n", ""),
    "logged, then a hang": (-6, f"{STALE}\n{TIMEOUT}", ""),
    "sockets in place of a card, then a hang at once": (-6, TIMEOUT, NO_CARD),
    "restarted, then a bug": (1, raised(STALE, "[rank1]: ") + raised("KeyError: 1", "[rank0]: "), ""),
    "a large message": (1, raised("RpcError: RESOURCE_EXHAUSTED: Received message larger than max"), ""),
}


@pytest.mark.parametrize(("exit_code", "stderr", "stdout"), BUGS.values(), ids=BUGS)
def test_in_doubt_the_program_is_at_fault(exit_code, stderr, stdout):
    assert cause.explain(exit_code, stderr, stdout)["kind"] == "application"


FAULTS = {
    "on stdout": (1, "", raised(ECC), "node_failure"),
    "logged as an error": (1, f"2026-01-01 10:00:00 ERROR train: {ECC}\nExiting\n", "", "node_failure"),
    "above a script's last words": (1, "GPUassert: uncorrectable ECC error encountered\n", "Done\n", "node_failure"),
    "restated in a handler": (1, raised(STALE) + HANDLING + raised("Stop: gave up after 3 attempts"), "", "transient"),
    "below torchrun, before the ranks are marked": (
        1,
        raised(STALE) + raised("ChildFailedError: ") + "=====\ntrain.py FAILED\n-----\n",
        "",
        "transient",
    ),
    "in a data loader": (
        1,
        raised("RuntimeError: Caught Stop in DataLoader worker process 0.") + "Original " + raised(STALE),
        "",
        "transient",
    ),
    "in a handler": (1, raised("KeyError: 1") + HANDLING + raised(ECC), "", "node_failure"),
    "wrapped": (1, raised(ECC) + CAUSED + raised("RuntimeError: no forward pass"), "", "node_failure"),
    "above a peer's timeout": (-6, raised(ECC) + TIMEOUT, "", "node_failure"),
    "behind NCCL's error": (1, raised("RuntimeError: NCCL error: unhandled system error"), NO_CARD, "node_failure"),
    "in a warning above its effect": (
        1,
        "x.py:1: UserWarning: CUDA initialization: Error 802: system not yet initialized\n  return count() > 0\n"
        + raised("RuntimeError: No CUDA GPUs are available"),
        "",
        "node_failure",
    ),
    "retries, then a timeout": (-6, TIMEOUT, "step 5 loss 0.2\n" + RETRIES, "transient"),
    "above a wrapper's last words": (1, raised(STALE) + "Training failed with exit code 1\n", "", "transient"),
    "above a last progress bar": (1, raised(STALE) + "Epoch 3:  5%|#  | 5/99 [00:01, 4it/s]\n", "", "transient"),
    "in Java": (
        1,
        'Exception in thread "main" a.B: no data\n\tat a.C.f(C.java:1)\n'
        "Caused by: java.io.IOException: Stale file handle\n",
        "",
        "transient",
    ),
    "among TensorFlow's root errors": (
        1,
        raised("ResourceExhaustedError: 2 root error(s) found.") + "  (0) Resource exhausted: OOM when allocating\n",
        "",
        "out_of_memory",
    ),
    "a loader that the kernel killed": (
        1,
        raised("RuntimeError: DataLoader worker (pid 7) is killed by signal: Killed.")
        + "slurmstepd: error: Detected 1 oom_kill event in StepId=1.0.\n",
        "",
        "out_of_memory",
    ),
}


@pytest.mark.parametrize(("exit_code", "stderr", "stdout", "kind"), FAULTS.values(), ids=FAULTS)
def test_a_fault_is_found_behind_its_effects(exit_code, stderr, stdout, kind):
    assert cause.explain(exit_code, stderr, stdout)["kind"] == kind


def test_a_chain_keeps_its_root_in_the_message_and_the_traceback():
    error = cause.explain(1, raised("KeyError: 'a'") + CAUSED + raised("OSError: b") + HANDLING + raised("Stop: c"))
    assert error["message"] == "Stop: c (caused by KeyError: 'a')"
    assert "OSError: b" in error["traceback"]


def test_a_crash_after_mere_progress_gives_only_the_signal():
    assert cause.explain(-11, "loading the model\nstep 5 loss 0.2\n")["message"] == "killed by SIGSEGV"


def test_what_the_program_survived_long_ago_does_not_decide_the_kind():
    assert cause.explain(1, raised(STALE), stderr_is_old=True)["kind"] == "application"
    assert cause.explain(-11, raised(STALE), stderr_is_old=True)["message"] == "killed by SIGSEGV"


def test_a_busy_gpu_is_not_the_hosts_fault_if_the_job_asked_for_none():
    stderr = raised("RuntimeError: CUDA error: CUDA-capable device(s) is/are busy or unavailable")
    assert [cause.explain(1, stderr, has_gpu=has)["kind"] for has in (True, False)] == ["node_failure", "application"]


def test_among_replicas_a_bug_comes_before_a_network_fault_and_that_before_a_timeout():
    errors = [cause.explain(1, stderr) for stderr in (TIMEOUT, RETRIES, raised("KeyError: 1"))]
    assert sorted(errors, key=cause.precedence) == errors[::-1]


EXITS = "srun: error: n1: task 0: Terminated\nsrun: error: n2: tasks 1-2: Exited with exit code 1\n"
SUMMARY = "  host      : n3.example.org\n  rank      : 5 (local_rank: 1)\n  exitcode  : 1 (pid: 8)\n"
LAST_EXIT = "srun: error: n3: tasks 3,5-7: Exited with exit code 1\n"


@pytest.mark.parametrize(
    ("stderr", "host"),
    [
        (raised(ECC) + EXITS, "n2"),
        (raised(ECC, "6: ") + EXITS + LAST_EXIT, "n3"),
        (raised(ECC, "[rank5]: ") + EXITS + SUMMARY + LAST_EXIT, "n3"),
        (EXITS + raised("KeyError: 'in the script itself'"), None),
        ("srun: error: n2: task 0: Exited with exit code 1\nCUDA error: uncorrectable ECC error encountered\n", "n2"),
        ("mpirun noticed that process rank 1 with PID 7 on node n4 exited on signal 11 (Segmentation fault).\n", "n4"),
    ],
    ids=["not one that srun stopped", "by label", "by rank", "not an earlier step's", "reported first", "mpirun"],
)
def test_a_scripts_error_names_the_host_of_its_step(stderr, host):
    assert cause.explain(1, stderr, is_script=True)["host"] == host


KNOWN_LINES = sorted({line for failure in development() for line in failure.stderr.splitlines()})
OUTPUTS = st.lists(st.sampled_from(KNOWN_LINES) | st.text(max_size=20), max_size=30).map("\n".join)


@given(st.sampled_from([1, 139, -6, -9]), OUTPUTS, OUTPUTS)
def test_any_output_gives_a_message_of_one_short_line(exit_code, stderr, stdout):
    message = cause.explain(exit_code, stderr, stdout, is_script=True)["message"]
    assert 0 < len(message) <= 2000
    assert "\n" not in message
