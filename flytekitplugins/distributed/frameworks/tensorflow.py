"""TensorFlow support: each rank gets a ``TF_CONFIG`` before the task's module is imported."""

import json
import os
import socket
import sys
from collections.abc import Sequence
from dataclasses import replace
from importlib import import_module
from importlib.util import find_spec

from ..errors import DistributedError
from ..placement import host_port
from .cuda_errors import CUDA_ERRORS
from .devices import UsableGpus, hide_other_ranks_gpus
from .framework import Blame, Framework, KnownError


def tf_config(addresses: Sequence[tuple[str, int]], rank: int) -> str:
    workers = [host_port(address, port) for address, port in addresses]
    return json.dumps({"cluster": {"worker": workers}, "task": {"type": "worker", "index": rank}})


class TensorFlow(Framework):
    """Prepares a rank for ``MultiWorkerMirroredStrategy``."""

    requires = ("tensorflow", "tensorflow")
    one_rank_per_host = True
    known_errors = (
        KnownError("collective ops? is aborted|coordination service", Blame.PEER, classes=("OpError", "RuntimeError")),
        KnownError("NCCL.*(remote process exit|communicator was aborted)", Blame.PEER, classes=("OpError",)),
        *(replace(each, classes=("OpError",)) for each in CUDA_ERRORS),
    )

    @staticmethod
    def binds_late() -> bool:
        return True

    @staticmethod
    def usable_gpus() -> UsableGpus:
        tf = import_module("tensorflow")
        count = len(tf.config.list_physical_devices("GPU"))
        return UsableGpus(count, f"TensorFlow {tf.__version__}", tf.test.is_built_with_gpu_support())

    def start(self, reserved: socket.socket) -> None:
        if find_spec("tf_keras"):
            # Keras 3's fit() does not work under MultiWorkerMirroredStrategy.
            os.environ.setdefault("TF_USE_LEGACY_KERAS", "1")
        self._bypass_proxy()
        if json.loads(os.environ.get("TF_CONFIG") or "{}").get("cluster"):
            # An outer launcher's TF_CONFIG is kept, since it may have roles that are not ranks. Ranks that the plugin
            # forks never inherit one.
            return
        if len(self.addresses) > 1 and _runtime_has_started():
            raise DistributedError(
                "TensorFlow started before TF_CONFIG could be set, so each worker would train alone: this process was "
                "already a rank when it imported the task's module. Move the strategy, and every tensor, dataset or "
                "model that is made at import, into the task's function."
            )
        hide_other_ranks_gpus(self.gpus)
        os.environ["TF_CONFIG"] = tf_config(self.addresses, self.place.rank)


def _runtime_has_started() -> bool:
    # TensorFlow has no public API that says whether its runtime has started.
    eager = sys.modules.get("tensorflow.python.eager.context")
    return bool(eager and getattr(eager.context_safe(), "_initialized", False))


FRAMEWORK = TensorFlow
