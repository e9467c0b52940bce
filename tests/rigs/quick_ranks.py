"""Cheap ranks for local jobs, in tests that are not about how a rank starts or exits."""

from flytekitplugins.distributed.frameworks import FRAMEWORKS
from tests.rigs.startup import short_exit

# A fork server preloads them for any module that imports the first. That is pytest, so one server does for all tests.
_MODULES = ("pytest", "torch", "torch._dynamo", "torch.distributed.checkpoint", "torch.distributed.optim", "s3fs")


def use_quick_ranks(monkeypatch, *modules):
    """Forks the ranks from a server that has imported torch's slow parts and ``modules``, and shortens their exit."""
    monkeypatch.setattr(FRAMEWORKS["torch"], "preload", staticmethod(lambda: (*_MODULES, *modules)))
    monkeypatch.setenv(short_exit.VARIABLE, "1")
    monkeypatch.setenv("OMP_NUM_THREADS", "1")  # A job of one rank would otherwise get a server of its own.
