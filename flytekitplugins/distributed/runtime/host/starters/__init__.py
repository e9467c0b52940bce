"""The ways to start a host's ranks: from a fork server, in a new interpreter, by mpirun or torchrun, or in place."""

from concurrent.futures import Future

from ....frameworks import FRAMEWORKS
from .elastic import TorchrunStarter
from .forked import ForkServerStarter
from .guarded_program import InterpreterStarter
from .mpirun import MpirunStarter
from .starter import HostContext, InPlaceStarter, Starter


def make_starter(host: HostContext, own_rank: "Future[HostContext]") -> Starter:
    """Returns the starter that suits the job. If this process is itself a rank, the starter resolves ``own_rank``."""
    if host.job.plan.in_place:
        return InPlaceStarter(host, own_rank)
    if host.job.plan.membership.is_elastic:
        return TorchrunStarter(host)
    if FRAMEWORKS[host.job.config.framework].needs_mpirun:
        return MpirunStarter(host)
    return InterpreterStarter(host) if InterpreterStarter.is_needed(host.env) else ForkServerStarter(host)
