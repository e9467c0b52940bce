"""The table of errors cannot be tried on a GPU here, so its phrases are looked up in the libraries that print them."""

import mmap
from importlib.util import find_spec
from pathlib import Path

import pytest

from flytekitplugins.distributed.frameworks import recognise

PHRASES = {
    "torch/lib/libc10_cuda.so": [
        "CUDA out of memory",
        "CUDA unknown error",
        "CUDA driver error: unknown error",
        "CUDA driver initialization failed",
        "Found no NVIDIA driver on your system",
        "Unexpected error from cudaGetDeviceCount",
    ],
    "torch/lib/libtorch_cuda.so": [
        "ncclUnhandledCudaError",
        "ncclInvalidUsage",
        "ncclInvalidArgument",
        "ncclSystemError",
        "ncclInternalError",
        "ncclRemoteError",
        "Watchdog caught collective operation timeout",
        "NCCL communicator was aborted",
        "Received a dump signal",
        "watchdog got stuck",
    ],
    "torch/lib/libtorch_cpu.so": [
        "op.preamble.length <= op.nbytes",
        "failed to pass monitoredBarrier",
        "wait timeout after",
        "seconds waiting for clients",
        "Failed to recv, got 0 bytes",
    ],
    "nvidia/nccl/lib/libnccl.so.2": ["Duplicate GPU detected", "Failed to CUDA calloc"],
}


@pytest.mark.slow
@pytest.mark.parametrize("library", PHRASES)
def test_the_libraries_still_say_what_the_table_knows(library):
    packages = Path(find_spec("torch").origin).parents[1]
    with open(packages / library, "rb") as file, mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as content:
        for phrase in PHRASES[library]:
            assert content.find(phrase.encode()) >= 0 and recognise({"RuntimeError"}, phrase), phrase


@pytest.mark.parametrize(
    ("classes", "text"),
    [
        ({"RuntimeError"}, "[enforce fail at gloo/transport/tcp/device.cc:84] Unable to find address for: eth9"),
        ({"RuntimeError"}, "the request to the data service timed out"),
        ({"RuntimeError"}, "could not read shard 7: socket timeout"),
        ({"ValueError"}, "gloo: Connection closed by peer"),
    ],
)
def test_an_error_that_only_resembles_a_known_one_is_the_ranks_own(classes, text):
    assert recognise(classes, text) is None
