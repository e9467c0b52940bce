"""Defines ``Worker``, which gives the code in a rank its place in the job and its client for the coordinator."""

from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from ...checkpoints.client import CheckpointClient
from ...context import DistributedTrainingContext, context_of
from ...frameworks.devices import GpuShare
from ...placement import Placement, RankPlace
from ...storage.files import Storage
from ..protocol.messages import Run
from .client import RankClient


@dataclass(frozen=True)
class Worker:
    """The argument of a rank's work: the rank's place in the job, its folders, GPUs and client for the coordinator."""

    place: RankPlace
    run: Run
    client: RankClient
    #: The local folder that the ranks of this host share. It outlives the job.
    folder: Path
    log_dir: Path
    gpus: GpuShare
    #: Whether the world size may change at a restart.
    is_elastic: bool = False
    #: Callbacks that run after the work, and a script's threads and exit handlers, before the rank reports success.
    last_steps: list[Callable[[], object]] = field(default_factory=list)

    def context(self, storage: Storage, pretended: Placement | None = None) -> DistributedTrainingContext:
        """Returns the context that the user's code gets in this rank. Its checkpoints go through ``storage``."""
        run = self.run
        self.log_dir.mkdir(parents=True, exist_ok=True)
        return context_of(
            pretended or self.place,
            run_id=run.id,
            log_dir=self.log_dir,
            _client=self.client,
            _checkpoints=run.locations and CheckpointClient(storage, run.locations, run.keep, self),
            _gpus=self.gpus,
            _most_ranks=run.most_hosts * self.place.local_world_size,
        )


#: The function that every rank runs, which returns JSON data or None. It is pickled, but never leaves its host.
Work = Callable[[Worker], Any]
