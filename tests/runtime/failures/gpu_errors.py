"""What a rank on a GPU raises or prints, put together from the formats in torch 2.13 and NCCL 2.29.

No GPU has produced these. ``tests/frameworks/test_torch_errors.py`` checks their key phrases against those libraries.
"""

from dataclasses import dataclass


def nccl(short, explained, last_error=""):
    where = "NCCL error in: /pytorch/torch/csrc/distributed/c10d/NCCLUtils.cpp:93"
    return f"{where}, {short} (run with NCCL_DEBUG=INFO for details), NCCL version 2.29.7\n{explained}\nLast error:\n{last_error}"  # noqa: E501


def aborted(reason):
    """What torch's watchdog and then C++ print as they end the process."""
    said = f"[PG ID 0 PG GUID 0(default_pg) Rank 3] Process group watchdog thread terminated with exception: {reason}"
    frames = "".join(f"frame #{n}: <unknown function> + 0x145c0 (0x7f00 in /lib/libtorch.so)\n" for n in range(25))
    trace = f"\n\nException raised from run at ProcessGroupNCCL.cpp:2100 (most recent call first):\n{frames}\n"
    last = f"terminate called after throwing an instance of 'c10::DistBackendError'\n  what():  {said}"
    return f"[rank3]:[E101 10:00:00.0 ProcessGroupNCCL.cpp:2093] {said}{trace}{last}{trace}{trace}"


@dataclass(frozen=True)
class Error:
    #: A class in torch or torch.distributed, or "abort" for text that is printed before SIGABRT.
    how: str
    text: str
    is_own: bool
    #: Words of the advice, if there is any.
    advice: str = ""
    retryable: bool = False


CUDA = ("unhandled cuda error", "ncclUnhandledCudaError: Call to CUDA function failed.")
USAGE = ("invalid usage", "ncclInvalidUsage: This usually reflects invalid usage of NCCL library.")
ARGUMENT = ("invalid argument", "ncclInvalidArgument: Invalid value for an argument.")
SYSTEM = ("unhandled system error", "ncclSystemError: System call (e.g. socket, malloc) or external library call")
REMOTE = ("remote process exited or there was a network error", "ncclRemoteError: A call failed possibly due to")
ASSERT = "CUDA error: device-side assert triggered\nCUDA kernel errors might be asynchronously reported"
TIMEOUT = (
    "[Rank 3] Watchdog caught collective operation timeout: WorkNCCL(SeqNum=7, OpType=ALLREDUCE, NumelIn=20, "
    "NumelOut=20, Timeout(ms)=600000) ran for 600012 milliseconds before timing out."
)
SHM = "Error while creating shared memory segment /dev/shm/nccl-a1b2c3 (size 9637888), error: No space left on device"
CLOSED = "socketProgress: Connection closed by remote peer host-0<40000>"
NO_ID = (
    "[3] is setting up NCCL communicator and retrieving ncclUniqueId from [0] via c10d key-value store by key '0', but "
    "store->get('0') got error: "
)
BACKEND = "DistBackendError"

ERRORS = {
    "allocator out of memory": Error("OutOfMemoryError", "CUDA out of memory. Tried to allocate 2 GiB", True, "batch"),
    "NCCL out of memory": Error(BACKEND, nccl(*CUDA, "Cuda failure 2 'out of memory'"), True, "smaller batch"),
    "NCCL cannot allocate": Error(BACKEND, nccl(*CUDA, "Failed to CUDA calloc 6291456 bytes"), True, "smaller batch"),
    "another CUDA error in NCCL": Error(BACKEND, nccl(*CUDA, "Cuda failure 'invalid device ordinal'"), True),
    "duplicate GPU": Error(
        BACKEND,
        nccl(*USAGE, "Duplicate GPU detected : rank 3 and rank 2 both on CUDA device 1a000"),
        True,
        "set_device",
    ),
    "invalid usage": Error(BACKEND, nccl(*USAGE), True),
    "invalid argument": Error(BACKEND, nccl(*ARGUMENT, "Broadcast : invalid root 9"), True),
    "full /dev/shm": Error(BACKEND, nccl(*SYSTEM, SHM), True, "shared_memory"),
    "a loader's full /dev/shm": Error(
        "RuntimeError", "unable to write to file </torch_41_123_0>: No space left on device (28)", True, "shared_memory"
    ),
    "system error": Error(BACKEND, nccl(*SYSTEM), True, "NCCL_DEBUG=INFO", retryable=True),
    "device-side assert": Error("AcceleratorError", ASSERT, True, "out of range"),
    "ECC": Error("AcceleratorError", "CUDA error: uncorrectable ECC error encountered", True, "hardware", True),
    "a node that is not ready": Error(
        BACKEND, nccl(*CUDA, "Cuda failure 802 'system not yet initialized'"), True, "out of service", retryable=True
    ),
    "the watchdog meets a failed launch": Error(
        "abort", aborted("CUDA error: unspecified launch failure"), True, "out of service", retryable=True
    ),
    "an error of a class that peers cause too": Error(BACKEND, "Tensors must be CUDA and dense", True),
    "the watchdog meets an assert": Error("abort", aborted(ASSERT), True, "out of range"),
    "the watchdog meets a bad address": Error(
        "abort", aborted("CUDA error: an illegal memory access was encountered"), True, "CUDA_LAUNCH_BLOCKING"
    ),
    "the watchdog meets a full /dev/shm": Error("abort", aborted(nccl(*SYSTEM, SHM)), True, "shared_memory"),
    "the watchdog is stuck": Error(
        "abort",
        "[F101 ProcessGroupNCCL.cpp:1750] [PG ID 0 Rank 3] ProcessGroupNCCL's watchdog got stuck for 480 seconds\n",
        True,
        "did not return",
        retryable=True,
    ),
    "the watchdog's timeout": Error("abort", aborted(TIMEOUT), False),
    "a timeout after a recovered error": Error("abort", f"CUDA out of memory.\n{aborted(TIMEOUT)}", False),
    "the watchdog meets a lost peer": Error("abort", aborted(nccl(*REMOTE, CLOSED)), False),
    "a timeout in wait()": Error(BACKEND, TIMEOUT, False),
    "a lost peer": Error(BACKEND, nccl(*REMOTE, CLOSED), False),
    "a lost peer as a system error": Error(BACKEND, nccl(*SYSTEM, CLOSED), False),
    "an aborted communicator": Error(BACKEND, "NCCL communicator was aborted on rank 3. ", False),
    "no id from rank 0": Error(BACKEND, f"{NO_ID}wait timeout after 600000ms, keys: /default_pg/0//cuda//0", False),
    "rank 0's store has gone": Error(BACKEND, f"{NO_ID}Connection reset by peer", False),
}
