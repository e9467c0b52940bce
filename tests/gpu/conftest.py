"""The suite that `make test-gpu` runs on a GPU. `make test-all` runs those of its cases that a CPU can run.

It needs only the package, pytest and torch, so `make test-gpu` leaves out tests/conftest.py and the rigs that it loads.
"""

import functools
import os
import signal

import pytest
import torch

from flytekitplugins.distributed.frameworks import FRAMEWORKS
from tests.rigs.job_results import verdicts  # noqa: F401

#: In seconds. It ends a case that hangs, also where pytest-timeout is not installed.
TIME_LIMIT = 400
#: The ranks are forked from a server that has imported these, and the modules that a test file names in ``PRELOAD``.
_MODULES = ("pytest", "torch", "torch._dynamo", "torch.distributed.checkpoint")


@functools.cache
def count_gpus():
    """It is cached, since torch's own count follows ``CUDA_VISIBLE_DEVICES``, which the cases change."""
    return torch.cuda.device_count() if torch.cuda.is_available() else 0


@pytest.fixture(params=[pytest.param("cpu", marks=pytest.mark.slow), pytest.param("cuda", marks=pytest.mark.gpu)])
def device(request):
    """The type of device that the ranks must get. A case for GPUs alone gives this parameter its own values."""
    return request.param


@pytest.fixture(autouse=True)
def machine(device, request, monkeypatch):
    """Shows the ranks as many GPUs as the case's marker ``gpus`` asks for, or else one. A CPU case sees none."""
    needed = marker.args[0] if (marker := request.node.get_closest_marker("gpus")) else 1
    if device == "cuda":
        if not (present := count_gpus()):
            pytest.exit(f"torch {torch.__version__} finds no GPU on this machine. See what nvidia-smi shows.", 1)
        if present < needed:
            pytest.skip(f"It needs {needed} GPUs, and this machine has {present}.")
    visible = os.environ.get("CUDA_VISIBLE_DEVICES", "0,1").split(",")
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", ",".join(visible[:needed]) if device == "cuda" else "")
    monkeypatch.setenv("OMP_NUM_THREADS", "1")  # Jobs of one rank and of two then share a fork server.
    modules = (*_MODULES, *getattr(request.module, "PRELOAD", ()))
    monkeypatch.setattr(FRAMEWORKS["torch"], "preload", staticmethod(lambda: modules))

    before = signal.signal(signal.SIGALRM, lambda *_: pytest.fail(f"The case has taken {TIME_LIMIT} s."))
    signal.alarm(TIME_LIMIT)
    yield
    signal.alarm(0)
    signal.signal(signal.SIGALRM, before)


def pytest_terminal_summary(terminalreporter):
    """Shows the figures that the cases have measured on a GPU, with the card's name."""
    reports = [each for each in terminalreporter.stats.get("passed", ()) if "[cuda" in each.nodeid]
    if figures := [f"{name}: {value}" for each in reports for name, value in each.user_properties]:
        terminalreporter.section(f"{torch.cuda.get_device_name()}, torch {torch.__version__}")
        terminalreporter.line("\n".join(figures))
