"""JAX support: each rank calls ``jax.distributed.initialize`` before the task's module is imported."""

import socket
from importlib.util import find_spec

from ..errors import DistributedError
from ..placement import host_port
from .devices import UsableGpus, hide_other_ranks_gpus
from .framework import Blame, Framework, KnownError


class Jax(Framework):
    """Connects a rank to JAX's coordination service, which rank 0 serves."""

    requires = ("jax", "jax")
    one_rank_per_host = True
    known_errors = (KnownError("coordination service", Blame.PEER),)

    @staticmethod
    def usable_gpus() -> UsableGpus:
        import jax

        build, has_plugin = f"JAX {jax.__version__}", find_spec("jax_plugins") is not None
        try:
            return UsableGpus(len(jax.local_devices(backend="gpu")), build, has_plugin)
        except RuntimeError as error:
            return UsableGpus(0, build, has_plugin, str(error))

    def start(self, reserved: socket.socket) -> None:
        bind_address = host_port(*reserved.getsockname()[:2])
        reserved.close()
        self._bypass_proxy()
        hide_other_ranks_gpus(self.gpus)
        import jax

        if len(self.addresses) == 1 or jax.distributed.is_initialized():
            return
        try:
            jax.distributed.initialize(
                coordinator_address=host_port(*self.addresses[0]),
                coordinator_bind_address=bind_address,
                num_processes=self.place.world_size,
                process_id=self.place.rank,
                cluster_detection_method="deactivate",
            )
        except RuntimeError as error:
            if "must be called before" not in str(error):
                raise
            raise DistributedError(
                "JAX computed something before it could be told of the other ranks: this process was already a rank "
                "when it imported the task's module. Move every array, key and jax.devices() call that is made at "
                "import into the task's function."
            ) from error


FRAMEWORK = Jax
