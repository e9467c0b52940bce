"""Elastic membership: torchrun decides which hosts take part, and starts a supervisor for each rank."""

import sys
from importlib.util import find_spec

from ....clusters.network import bind
from ....config import seconds
from ....frameworks.framework import missing
from ....limits import LIMITS
from ....placement import host_port
from ...protocol.messages import Invitation, Start
from ..commands import command, wrapper
from .guarded_program import GuardedProgram
from .starter import HostContext, Starter


class TorchrunStarter(Starter):
    """Starts the ranks of an elastic job with torchrun. One torchrun per host lasts through all restarts."""

    _launcher: GuardedProgram | None = None

    def __init__(self, host: HostContext) -> None:
        super().__init__(host)
        if find_spec("torch") is None:
            raise missing("torch", "torch")

    def invite(self) -> Invitation:
        # Reserve the rendezvous port by binding without listening. torchrun can still bind it, but nobody else gets it.
        self._reserved = bind([0], loopback=self.host.job.plan.loopback, purpose="torchrun")
        return Invitation(rendezvous_port=self._reserved.getsockname()[1])

    async def prepare(self, invitation: Invitation, host_0: str, own: str) -> None:
        self._endpoint, self._own = host_port(host_0, invitation.rendezvous_port), own

    async def start(self, order: Start) -> None:
        if self._launcher:
            return  # On a restart, the torchrun that is already running starts the new workers itself.
        job, member = self.host.job, self.host.member
        limit = round(seconds(job.config.join_timeout)) + 1
        settings = f"is_host={int(member.index == 0)},last_call_timeout={LIMITS.last_call}"
        options = {
            "nnodes": f"{job.plan.membership.fewest}:{len(job.plan.membership.names)}",
            "nproc-per-node": member.ranks,
            "rdzv-backend": "c10d",
            "rdzv-endpoint": self._endpoint,
            "rdzv-id": "job",
            "rdzv-conf": f"{settings},join_timeout={limit},read_timeout={limit}",
            "local-addr": self._own,
            # The coordinator enforces max_restarts for the whole job, so torchrun gets no limit of its own.
            "max-restarts": 2**30,
            "log-dir": self.host.directory.path / "torchrun",
        }
        arguments = [sys.executable, "-m", "torch.distributed.run"]
        if job.plan.loopback and member.index == 0:
            arguments = command("local_torchrun", self._reserved.getsockname()[1])
        arguments += [f"--{name}={value}" for name, value in options.items()]
        arguments += ["--no-python", *command("supervisor", self.host.directory.path, "torchrun")]
        # The ranks make their own store, so torchrun need not make one for them.
        env = {**self.host.env, "TORCH_DISABLE_SHARE_RDZV_TCP_STORE": "1"}
        self._launcher = await GuardedProgram.start(
            self.host, "torchrun", wrapper(env) + arguments, env, is_shown=False
        )

    async def close(self) -> None:
        if self._launcher:
            await self._launcher.end()
        if self.host.member.index == 0:
            self._reserved.close()
