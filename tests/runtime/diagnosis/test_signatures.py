"""Each row of the table of signatures, against the text that programs print."""

import re

import pytest

from airflow_torchx.exceptions import JobFailed
from airflow_torchx.runtime.diagnosis.signatures import SIGNATURES, signature_of
from airflow_torchx.runtime.replica import cause

BUG, NODE, PASSING = ("application", None), ("node_failure", None), ("transient", None)
GPU, HOST = ("out_of_memory", "gpu"), ("out_of_memory", "host")
EXAMPLES = {
    "device-side assert": (BUG, "RuntimeError: CUDA error: device-side assert triggered"),
    "Xid of a program": (BUG, "NVRM: Xid (PCI:0000:3b:00): 31, pid=7, Ch 00000008, MMU Fault"),
    "ECC": (NODE, "RuntimeError: CUDA error: uncorrectable ECC error encountered"),
    "NVLink": (NODE, "CUDA error: uncorrectable NVLink error detected during the execution"),
    "lost GPU": (NODE, "pynvml.NVMLError_GpuIsLost: GPU is lost"),
    "Xid of a device": (NODE, "NVRM: Xid (PCI:0000:3b:00): 119, Timeout waiting for RPC from GSP"),
    "busy GPU": (NODE, "RuntimeError: CUDA error: all CUDA-capable devices are busy or unavailable"),
    "fabric manager": (NODE, "RuntimeError: cuda runtime error (802) : system not yet initialized"),
    "AMD hardware error": (NODE, "amdgpu: {1}uncorrectable hardware error(ERREVENT_ATHUB_INTERRUPT) detected!"),
    "Neuron memory": (NODE, "RuntimeError: nrt_execute status=NRT_EXEC_HW_ERR_HBM_UE"),
    "InfiniBand card": (NODE, "NCCL WARN NET/IB : Got async event : local catastrophic error"),
    "InfiniBand card that does not open": (NODE, "NCCL WARN Call to ibv_open_device failed"),
    "locked memory": (BUG, "NCCL WARN Call to ibv_reg_mr failed with error Cannot allocate memory"),
    "shared memory": (BUG, "ERROR: Unexpected bus error in worker. This might be caused by insufficient shared memory"),
    "full disk": (BUG, "OSError: [Errno 122] Disk quota exceeded"),
    "open files": (BUG, "OSError: [Errno 24] Too many open files"),
    "Java heap": (("out_of_memory", None), "java.lang.OutOfMemoryError: Java heap space"),
    "host memory": (HOST, "numpy._core._exceptions._ArrayMemoryError: Unable to allocate 7.28 TiB for an array"),
    "Slurm's memory limit": (HOST, "slurmstepd: error: Detected 1 oom_kill event in StepId=1.0."),
    "GPU memory in PyTorch": (GPU, "torch.OutOfMemoryError: HIP out of memory. Tried to allocate 2.00 GiB"),
    "GPU memory in JAX and TensorFlow": (
        GPU,
        "XlaRuntimeError: RESOURCE_EXHAUSTED: Failed to allocate request for 1GiB",
    ),
    "GPU memory in CUDA": (GPU, "MemoryError: std::bad_alloc: out_of_memory: CUDA error: cudaErrorMemoryAllocation"),
    "some memory": (("out_of_memory", None), "run.sh: fork: Cannot allocate memory"),
    "local server": (BUG, "HTTPError: 503 Server Error: Service Unavailable for url: http://localhost:8000/v1"),
    "InfiniBand retries": (PASSING, "NCCL WARN NET/IB : Got completion with error 12, opcode 0, len 0"),
    "EFA peer": (PASSING, "NCCL WARN NET/OFI Request 0x1 completed with error. Error: 15 (Unresponsive receiver)"),
    "rendezvous port": (PASSING, "DistNetworkError: The server socket has failed to listen. name: EADDRINUSE"),
    "NFS": (PASSING, "nfs: server store1 not responding, timed out"),
    "lost mount": (PASSING, "BrokenPipeError: [Errno 108] Cannot send after transport endpoint shutdown: '/lustre/a'"),
    "name server": (PASSING, "socket.gaierror: [Errno -3] Temporary failure in name resolution"),
    "busy server": (PASSING, "ClientError: An error occurred (SlowDown) when calling the GetObject operation"),
    "broken download": (PASSING, "http.client.IncompleteRead: IncompleteRead(10 bytes read, 90 more expected)"),
    "illegal access": (BUG, "RuntimeError: CUDA error: unspecified launch failure"),
    "AMD GPU hang": (BUG, "HW Exception by GPU node-4 (Agent handle: 0x1e) reason :GPU Hang"),
    "InfiniBand access": (BUG, "NCCL WARN NET/IB : Got completion from peer 10.0.0.2<1> with error 4, opcode 0"),
    "NCCL usage": (BUG, "NCCL WARN Duplicate GPU detected : rank 1 and rank 0 both on CUDA device 17000"),
    "GPU number": (BUG, "RuntimeError: CUDA error: invalid device ordinal"),
    "missing library": (BUG, "ImportError: libcudnn.so.8: cannot open shared object file: No such file or directory"),
    "collective timeout": (BUG, "[Rank 1] Watchdog caught collective operation timeout: WorkNCCL(SeqNum=8)"),
    "lost peer": (BUG, "RuntimeError: [gloo/transport/tcp/pair.cc:547] Connection closed by peer"),
    "NCCL without a reason": (BUG, "RuntimeError: NCCL error in: a.cpp:1, unhandled system error"),
}


@pytest.mark.parametrize("row", SIGNATURES, ids=lambda row: row.name)
def test_a_row_gives_its_kind_and_its_hint(row):
    outcome, text = EXAMPLES[row.name]
    assert signature_of(text) is row
    error = cause.explain(1, f"{text}\n")
    assert (error["kind"], error["memory"], error["hint"]) == (*outcome, row.hint)
    assert cause.is_secondary(error) == row.is_secondary
    assert JobFailed.of_kind(row.kind)
    assert re.fullmatch(r"https://\S+|[\w.-]+/[\w.-]+#\d+", row.source)


def test_an_unknown_error_has_no_hint():
    assert cause.explain(1, "ValueError: no\n")["hint"] is None
