"""The known error messages of torch, NCCL and gloo. The first entry that matches an error is used.

The wording is that of torch 2.13 with NCCL 2.29, and of public reports from torch 2.1 on. An exception's class is not
enough, since torch raises ``DistBackendError`` both for a rank's own mistake and for a peer that has exited.
"""

from ..cuda_errors import CUDA_ERRORS
from ..framework import Blame, KnownError

# torch.distributed.checkpoint wraps a collective's error in a CheckpointException.
_WRAPPED = ("RuntimeError", "CheckpointException")

KNOWN_ERRORS: tuple[KnownError, ...] = (
    # NCCL reports a duplicate GPU as the "Last error" of an ncclInvalidUsage.
    KnownError(
        "Duplicate GPU detected",
        Blame.OWN,
        "Two ranks use one GPU. Call ctx.init_process_group() or torch.cuda.set_device(ctx.local_rank) before the "
        "first collective, and run no more ranks on a host than it has GPUs.",
    ),
    # A full /dev/shm shows as the "Last error" of an ncclSystemError, or as one of two errors in a DataLoader worker.
    KnownError(
        r"creating shared memory segment|failed to extend /dev/shm|out of shared memory|</torch_\w+>: No space left",
        Blame.OWN,
        "/dev/shm is full. Raise the task's shared_memory, or use fewer DataLoader workers.",
    ),
    *CUDA_ERRORS,
    KnownError("ncclInvalidUsage|ncclInvalidArgument", Blame.OWN),
    # gloo aborts a rank that receives a larger tensor than it expects.
    KnownError(
        r"op\.preamble\.length <= op\.nbytes",
        Blame.MISMATCH,
        "All ranks must pass tensors of one shape and type to a collective.",
    ),
    KnownError(
        r"gloo.*(connection (closed|reset|refused)|timed out|timeout|read error|writev|broken pipe|socket closed)",
        Blame.PEER,
        classes=_WRAPPED,
    ),
    KnownError("(failed to pass|timed out in|successfully reached) monitoredBarrier", Blame.PEER),
    # These messages are the NCCL watchdog's timeout, and the errors that follow it in other threads and ranks.
    KnownError(
        "Watchdog caught collective operation timeout|NCCL communicator was aborted|dump signal|NCCL timeout",
        Blame.PEER,
        classes=_WRAPPED,
    ),
    # Before NCCL 2.14 every closed connection is reported as an ncclSystemError, and later some still are.
    KnownError(
        "ncclRemoteError|NCCL.*(remote process exit|connection (closed|reset|refused|timed out))",
        Blame.PEER,
        classes=_WRAPPED,
    ),
    # These are timeouts and closed connections of the rendezvous store. Older torch raises a plain RuntimeError for
    # them.
    KnownError(
        r"wait timeout after|(^|got error: )Socket Timeout|seconds waiting for clients"
        r"|failed to (recv|send), \w+ 0 bytes",
        Blame.PEER,
        classes=_WRAPPED,
    ),
    KnownError("timed out|connection (reset|closed)|broken pipe", Blame.PEER, classes=("DistError",)),
    # torch's monitor thread aborts the process when the NCCL watchdog has been stuck for eight minutes.
    KnownError(
        "watchdog got stuck|watchdog hang",
        Blame.OWN,
        "A call into CUDA or NCCL did not return, or some thread never released Python's lock.",
        retryable=True,
    ),
    KnownError(
        "ncclSystemError|ncclInternalError",
        Blame.OWN,
        "Set NCCL_DEBUG=INFO to see which call failed. A wrong NCCL_SOCKET_IFNAME is a common reason.",
        retryable=True,
    ),
)
