"""The ways to start a host's ranks. Each is an object that the agent holds, in the task process."""

from concurrent.futures import Future

from ....frameworks import FRAMEWORKS
from .elastic import TorchrunStarter
from .forked import ForkServerStarter
from .in_place import InPlaceStarter
from .interpreter import InterpreterStarter
from .mpirun import MpirunStarter
from .starter import HostContext, Starter


def make_starter(host: HostContext, own_rank: "Future[HostContext]") -> Starter:
    """``own_rank`` is set if the task process is itself a rank, when it is time for its work."""
    if host.job.plan.in_place:
        return InPlaceStarter(host, own_rank)
    if host.job.plan.membership.is_elastic:
        return TorchrunStarter(host)
    if FRAMEWORKS[host.job.config.framework].needs_mpirun:
        return MpirunStarter(host)
    return InterpreterStarter(host) if InterpreterStarter.is_needed(host.env) else ForkServerStarter(host)
