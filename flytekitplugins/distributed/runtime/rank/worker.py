"""What a rank's work is given: its place in the job, and its way to the other ranks."""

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
    """What a rank's work is given, in the rank's process: its place in the job and its way to the other ranks."""

    place: RankPlace
    run: Run
    client: RankClient
    #: Shared by the ranks of this host. It outlives the job.
    folder: Path
    log_dir: Path
    gpus: GpuShare
    #: Whether the world size may change at a restart.
    is_elastic: bool = False
    #: What the work leaves to be done after its threads and exit handlers, before the rank counts as finished.
    last_steps: list[Callable[[], object]] = field(default_factory=list)

    def context(self, storage: Storage, pretended: Placement | None = None) -> DistributedTrainingContext:
        """Makes the context that the user's code gets in this rank. Its checkpoints go through ``storage``."""
        run = self.run
        self.log_dir.mkdir(parents=True, exist_ok=True)
        return context_of(
            pretended or self.place,
            run_id=run.id,
            log_dir=self.log_dir,
            _client=self.client,
            _checkpoints=run.locations and CheckpointClient(storage, run.locations, run.keep, self),
            _gpus=self.gpus,
        )


#: Runs on every rank and returns JSON or None. It is pickled for ranks that we start, and never leaves its host.
Work = Callable[[Worker], Any]
