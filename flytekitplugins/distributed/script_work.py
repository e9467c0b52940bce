"""What each rank of ``flyte-distributed run`` does. It imports neither the command line's parser nor Flyte."""

import os
import threading
from collections.abc import Mapping
from dataclasses import dataclass
from functools import partial
from typing import Literal

from .checkpoints.ranks import Checkpoints
from .checkpoints.storage import Storage
from .context import checkpoints_of, run_as
from .frameworks.torch import serve_store
from .runtime.job import Worker
from .runtime.rank.stop_signal import end_on_sigterm
from .runtime.scripts import become_script, run_program


@dataclass(frozen=True, kw_only=True)
class ScriptWork:
    """The command makes it, and each rank calls it."""

    #: What to run, and then its arguments.
    argv: tuple[str, ...]
    kind: Literal["script", "module", "program"]
    #: Set after the variables that every rank gets.
    variables: Mapping[str, str]
    #: Whether rank 0 serves torch's store for the program, as torchrun does. Its own would be on every address.
    serves_store: bool = False

    def __call__(self, worker: Worker) -> None:
        os.environ.update(self.variables)
        if self.serves_store:
            os.environ["TORCHELASTIC_USE_AGENT_STORE"] = "True"
            _store = serve_store(worker.place) if worker.place.rank == 0 else None
        survive_sigterm, has_asked = end_on_sigterm(), threading.Event()

        def when_asked() -> None:
            # A script that has its context can hear of a stop, and so gets the time to save.
            if not has_asked.is_set() and threading.current_thread() is threading.main_thread():
                has_asked.set()
                survive_sigterm()

        run_as(context := worker.context(Storage()), when_asked)
        if worker.run.locations:
            worker.last_steps.append(partial(_await_saves, worker, checkpoints_of(context)))
        if self.kind == "program":
            run_program(self.argv)
        else:
            become_script(self.argv, is_module=self.kind == "module")


def _await_saves(worker: Worker, checkpoints: Checkpoints) -> None:
    # After a stop signal a script's peers may be in a collective, and leave it only when this rank has gone.
    if not worker.client.was_signalled:
        checkpoints.finish()
    elif worker.place.rank == 0:
        checkpoints.await_saves()
