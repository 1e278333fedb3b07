"""The errors that are known by their text: the kind of failure that each means, and what to do about it.

The first row that matches wins. A row blames the cluster only if no bug is known to print its text. Rows are matched
against the error that ended the program, and never against all of its output.
"""

from __future__ import annotations

import re
from typing import NamedTuple


class Signature(NamedTuple):
    name: str
    pattern: str
    kind: str
    hint: str
    #: A public report (``owner/repository#number`` on GitHub) or a manual that shows the text.
    source: str
    #: Which memory ran out. It is None for a limit that more memory would not lift.
    memory: str | None = None
    #: The death of a peer causes it too, so it is the job's cause only if no replica has another.
    is_secondary: bool = False
    #: It says nothing about the host unless the job was given a GPU.
    needs_gpu: bool = False


_REPORT_GPU = "Ask the cluster's administrators to reset or replace this host's GPU."
_REPORT_CARD = "Ask the cluster's administrators to check this host's InfiniBand card."
_CHECK_FABRIC = "Run the job again, and ask the cluster's administrators to check the network if this recurs."
_CHECK_DISK = "Run the job again, and tell the cluster's administrators if the file system keeps failing."
_RETRY_REQUESTS = "Run the job again, and let the program retry its requests or read its data from the cluster's disk."
_LESS_GPU_MEMORY = "Lower the batch size, shard the model, or ask for GPUs with more memory."
MORE_MEMORY = "Ask for more memory, or hold less data in it at a time."
_FIND_KERNEL = "Run with CUDA_LAUNCH_BLOCKING=1 to find the call, and suspect the GPU only if just one host fails."
_THIS_HOST = r"\b(localhost|127\.0\.0\.1|0\.0\.0\.0)\b"

SIGNATURES = (
    # The program's own faults, which make later calls fail in many other ways.
    Signature(
        "device-side assert",
        r"device-side assert triggered|cudaErrorAssert|thread: \[\d+,\d+,\d+\] Assertion .* failed",
        "application",
        "Look for an index or a label that is out of range; CUDA_LAUNCH_BLOCKING=1 shows the call.",
        "NVIDIA/nccl#1504",
    ),
    Signature(
        "Xid of a program",
        r"NVRM: Xid \([^)]*\): (13|31|43)\b",
        "application",
        _FIND_KERNEL,
        "https://docs.nvidia.com/deploy/xid-errors/",
    ),
    # Devices.
    Signature(
        "ECC",
        r"uncorrectable ECC error (encountered|detected)|(CUDA|cuda)\b.*uncorrectable ECC error"
        r"|ERROR_ECC_UNCORRECTABLE|(cuda|hip)ErrorECC(Un|Not)[cC]orrectable",
        "node_failure",
        _REPORT_GPU,
        "jade-hpc-gpu/jade-hpc-gpu.github.io#194",
    ),
    Signature(
        "NVLink",
        r"uncorrectable NVLink error|ERROR_NVLINK_UNCORRECTABLE|cudaErrorNvlinkUncorrectable",
        "node_failure",
        "Ask the cluster's administrators to check this host's NVLink.",
        "pytorch/pytorch#58155",
    ),
    Signature(
        "lost GPU",
        r"GPU is lost|GPU_IS_LOST|GpuIsLost|fallen off the bus|Unable to determine the device handle for (GPU|gpu)",
        "node_failure",
        _REPORT_GPU,
        "rwth-i6/returnn#1486",
    ),
    Signature(
        "Xid of a device",
        r"NVRM: Xid \([^)]*\): (48|62|64|74|79|95|119|120)\b",
        "node_failure",
        _REPORT_GPU,
        "https://docs.nvidia.com/deploy/xid-errors/",
    ),
    Signature(
        "busy GPU",
        r"CUDA-capable devices?(\(s\))? (is/are|are|is) busy or unavailable|cudaErrorDevicesUnavailable"
        r"|CUDA_ERROR_DEVICE_UNAVAILABLE",
        "node_failure",
        "Check that no two of the job's processes share a GPU in exclusive mode; otherwise the GPU needs a reset.",
        "E3SM-Project/E3SM#8699",
        needs_gpu=True,
    ),
    Signature(
        "fabric manager",
        r"(802|CUDA|cuda).*system not yet initialized|CUDA_ERROR_SYSTEM_NOT_READY|cudaErrorSystemNotReady",
        "node_failure",
        "Ask the cluster's administrators to check nvidia-fabricmanager on this host.",
        "pytorch/pytorch#35710",
        needs_gpu=True,
    ),
    Signature(
        "AMD hardware error",
        r"uncorrectable hardware error ?\(ERREVENT_",
        "node_failure",
        _REPORT_GPU,
        "ROCm/legacy-rocm-build#4021",
    ),
    Signature(
        "Neuron memory",
        r"NRT_EXEC_HW_ERR_(REPAIRABLE_)?(HBM|NC)_UE",
        "node_failure",
        "Ask the cluster's administrators to restart or replace this host.",
        "https://awsdocs-neuron.readthedocs-hosted.com/en/latest/neuron-runtime/api/nrt_status.html",
    ),
    Signature("InfiniBand card", r"local catastrophic error", "node_failure", _REPORT_CARD, "NVIDIA/nccl#230"),
    Signature(
        "InfiniBand card that does not open",
        # A container that is not given the card, or a job at one of its limits, fails in these ways on every host.
        r"ibv_open_device(\(\S*\))? failed"
        r"(?!.*(Permission denied|No such file|not permitted|Too many open files|Cannot allocate memory))",
        "node_failure",
        _REPORT_CARD,
        "NVIDIA/nccl#2428",
    ),
    # The site's limits. Some of them speak of memory, but a larger request would not help.
    Signature(
        "locked memory",
        r"ibv_(reg_mr|create_cq|create_qp)\w*(\(.*\))? failed",
        "application",
        "Raise the limit on locked memory (ulimit -l) for the job.",
        "https://docs.nvidia.com/deeplearning/nccl/user-guide/docs/troubleshooting.html",
    ),
    Signature(
        "shared memory",
        r"(insufficient|out of) shared memory|(creating|extend|write to file).{0,40}(/dev/shm|</torch_)"
        r"|No space left on device.*/dev/shm",
        "application",
        "Give the job a larger /dev/shm, or use fewer data loader workers.",
        "https://docs.nvidia.com/deeplearning/nccl/user-guide/docs/troubleshooting.html",
    ),
    Signature(
        "full disk",
        r"No space left on device|Disk quota exceeded",
        "application",
        "Free some space or quota on the disk that the job writes to.",
        "https://man7.org/linux/man-pages/man3/errno.3.html",
    ),
    Signature(
        "open files",
        r"Too many open files",
        "application",
        "Close files sooner, or raise the limit on open files (ulimit -n) for the job.",
        "https://man7.org/linux/man-pages/man3/errno.3.html",
    ),
    # Memory.
    Signature(
        "Java heap",
        r"java\.lang\.OutOfMemoryError|JavaScript heap out of memory",
        "out_of_memory",
        "Raise the program's own limit on its heap, such as Java's -Xmx, and ask for that much memory.",
        "deepjavalibrary/djl#543",
    ),
    Signature(
        "host memory",
        r"(?<![A-Za-z])(_Array|Arrow)?MemoryError\b(?!.*(CUDA|cuda))"
        r"|DefaultCPUAllocator: (can't allocate|not enough) memory"
        r"|std::bad_alloc(?!.*(CUDA|cuda|rmm))|cannot allocate (vector|memory block) of size|\[Errno 12\]"
        r"|memory allocation of \d+ bytes failed|runtime: out of memory|OOM when allocating.*device:CPU"
        r"|Allocation would exceed memory limit|OutOfMemoryError\(\)|node (was )?running low on memory",
        "out_of_memory",
        MORE_MEMORY,
        "TIGRLab/admin#303",
        memory="host",
    ),
    Signature(
        "Slurm's memory limit",
        r"Detected \d+ oom[-_]kill event|srun: error: .*: Out Of Memory|Exceeded (job|step) memory limit",
        "out_of_memory",
        MORE_MEMORY,
        "ArjunaCluster/ArjunaUsers#52",
        memory="host",
    ),
    Signature(
        "GPU memory in PyTorch",
        r"(CUDA|HIP|XPU|MPS backend) out of memory|(torch|cuda)[\w.]*\.OutOfMemoryError",
        "out_of_memory",
        _LESS_GPU_MEMORY,
        "awslabs/sockeye#897",
        memory="gpu",
    ),
    Signature(
        "GPU memory in JAX and TensorFlow",
        # gRPC has a RESOURCE_EXHAUSTED too, for quotas and large messages.
        r"(RESOURCE_EXHAUSTED|Resource exhausted|ResourceExhaustedError).*([Oo]ut of memory|to allocate|allocating|OOM)"
        r"|OOM when allocating tensor",
        "out_of_memory",
        _LESS_GPU_MEMORY,
        "google-research/t5x#870",
        memory="gpu",
    ),
    Signature(
        "GPU memory in CUDA",
        r"(?i:cuda|hip\b|GPUassert).{0,80}out of memory|CUDA_ERROR_OUT_OF_MEMORY|cudaErrorMemoryAllocation"
        r"|hipErrorOutOfMemory|CU(BLAS|DNN|SOLVER|SPARSE)_STATUS_ALLOC_FAILED|CUFFT_ALLOC_FAILED|Out of GPU memory",
        "out_of_memory",
        _LESS_GPU_MEMORY,
        "patrickbryant1/AFProfile#8",
        memory="gpu",
    ),
    Signature(
        "some memory",
        r"OutOfMemoryError|(^|: )([Oo]ut of memory|Cannot allocate memory)\b",
        "out_of_memory",
        "Hold less data in memory at a time, or ask for more of it.",
        "https://man7.org/linux/man-pages/man3/errno.3.html",
    ),
    # Passing faults, which those of a server that the job itself runs are not.
    Signature(
        "local server",
        rf"(Server Error|Client Error|ConnectionPool|\b50[234]\b).*{_THIS_HOST}|://{_THIS_HOST}.*\b50[234]\b",
        "application",
        "Check that the job starts the server at this address, and read that server's log.",
        "facebookresearch/SlowFast#337",
    ),
    Signature(
        "InfiniBand retries",
        r"Got completion .*(error |status=)(12\b|IBV_WC_RETRY_EXC_ERR)|[Tt]ransport retry count(er)? exceeded",
        "transient",
        _CHECK_FABRIC,
        "NVIDIA/nccl#1405",
        is_secondary=True,
    ),
    Signature(
        "EFA peer",
        r"NET/OFI .*Unresponsive receiver",
        "transient",
        _CHECK_FABRIC,
        "ofiwg/libfabric#10410",
        is_secondary=True,
    ),
    Signature(
        "rendezvous port",
        r"server socket has failed to .*([Aa]ddress already in use|EADDRINUSE)|RuntimeError: Address already in use",
        "transient",
        "Leave MASTER_PORT as the job sets it, or choose a port that no other job on the host uses.",
        "facebookresearch/maskrcnn-benchmark#241",
    ),
    Signature(
        "NFS",
        r"[Ss]tale (NFS )?file handle|nfs: server \S+ not responding",
        "transient",
        "Run the job again; if this recurs, keep files that several hosts rewrite, such as caches, on local disks.",
        "databricks/megablocks#106",
    ),
    Signature(
        "lost mount",
        r"Cannot send after transport endpoint shutdown|Transport endpoint is not connected: ['\"]/",
        "transient",
        _CHECK_DISK,
        "whamcloud/integrated-manager-for-lustre#230",
    ),
    Signature(
        "name server",
        r"Temporary failure in name resolution",
        "transient",
        "Run the job again; if this recurs, the cluster's hosts may have no way to the internet.",
        "huggingface/datasets#6172",
    ),
    Signature(
        "busy server",
        r"\b50[234] Server Error|HTTP Error 50[234]\b|\b50[234],? (Bad Gateway|Service Unavailable|Gateway Time)"
        r"|429 Client Error: Too Many Requests|An error occurred \((SlowDown|ServiceUnavailable|InternalError|503)\)",
        "transient",
        _RETRY_REQUESTS,
        "huggingface/datasets#6577",
    ),
    Signature(
        "broken download",
        r"Connection broken: |Connection aborted\.', ConnectionResetError|IncompleteRead\(\d+ bytes read"
        r"|Read timeout on endpoint URL|HTTPSConnectionPool\(.*\): Read timed out",
        "transient",
        _RETRY_REQUESTS,
        "workforce-data-initiative/skills-ml#82",
    ),
    # Faults that a bug can cause as well as a device.
    Signature(
        "illegal access",
        r"illegal memory access|unspecified launch failure|CUDA_ERROR_(ILLEGAL_ADDRESS|LAUNCH_FAILED)"
        r"|Memory access fault by GPU|Invalid access of peer GPU memory",
        "application",
        _FIND_KERNEL,
        "vllm-project/vllm#6042",
    ),
    Signature(
        "AMD GPU hang",
        r"HW Exception by GPU node.*GPU Hang",
        "application",
        "Look for a kernel that never ends, and suspect the GPU only if just one host fails.",
        "ROCm/legacy-rocm-build#5259",
    ),
    Signature(
        "InfiniBand access",
        # Status 5 only says that a request was flushed after an earlier error.
        r"Got completion .*(error |status=)(?!5\b|IBV_WC_WR_FLUSH)",
        "application",
        "Check the buffers given to NCCL and the site's GPUDirect settings; NCCL_DEBUG=INFO shows more.",
        "NVIDIA/nccl#1710",
    ),
    # Wrong settings.
    Signature(
        "NCCL usage",
        r"Duplicate GPU detected|ncclInvalidUsage|NCCL error.*invalid usage",
        "application",
        "Give each rank a GPU of its own, chosen by LOCAL_RANK; NCCL_DEBUG=WARN shows more.",
        "NVIDIA/nccl#1609",
    ),
    Signature(
        "GPU number",
        r"invalid device ordinal",
        "application",
        "Start no more processes on a host than it has GPUs, and choose each GPU by LOCAL_RANK.",
        "pytorch/examples#840",
    ),
    Signature(
        "missing library",
        r"cannot open shared object file: No such file|Could not load library lib",
        "application",
        "Load the library's module in setup, or add its folder to LD_LIBRARY_PATH.",
        "kohya-ss/sd-scripts#1434",
    ),
    # Errors that a peer's failure causes.
    Signature(
        "collective timeout",
        r"Watchdog caught collective operation timeout|Timed out waiting \d+ms for (send|recv) operation",
        "application",
        "Look for a rank that hung, or that skipped a collective call which the others made.",
        "huggingface/accelerate#3861",
        is_secondary=True,
    ),
    Signature(
        "lost peer",
        r"Connection (closed|reset) by (remote )?peer|Broken pipe|DistNetworkError|DistStoreError"
        r"|gloo/transport(?!/tcp/device)|Rendezvous(Connection|Closed|GracefulExit)Error|remote process exit"
        r"|ncclRemoteError|NCCL communicator was aborted|NCCL WARN Cuda failure",
        "application",
        "Look in the logs of the other processes for one that ended first.",
        "awslabs/sockeye#897",
        is_secondary=True,
    ),
    Signature(
        "NCCL without a reason",
        r"nccl(System|UnhandledCuda|Internal)Error|unhandled (system|cuda) error",
        "application",
        "Run with NCCL_DEBUG=WARN, which makes NCCL print its reason.",
        "NVIDIA/nccl#1657",
        is_secondary=True,
    ),
)


def signature_of(text: str) -> Signature | None:
    """Return the first row that matches an error's text."""
    return next((row for row in SIGNATURES if re.search(row.pattern, text)), None)
