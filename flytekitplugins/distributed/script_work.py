"""What each rank of ``flyte-distributed run`` does. It imports neither the command line's parser nor Flyte."""

import os
import threading
from collections.abc import Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, Literal, NoReturn, cast

from .config import Keep
from .context import run_as
from .errors import DistributedError
from .frameworks.torch import serve_store
from .job_handles import CheckpointCalls
from .runtime import Worker, become_script, end_on_sigterm, run_program

if TYPE_CHECKING:
    from .checkpoints.storage import Storage


@dataclass(frozen=True, kw_only=True)
class ScriptWork:
    """The command makes it, and each rank calls it."""

    #: What to run, and then its arguments.
    argv: tuple[str, ...]
    kind: Literal["script", "module", "program"]
    #: Set after the variables that every rank gets.
    variables: Mapping[str, str]
    checkpoint_root: str | None
    #: Each host draws one, and host 0's counts.
    run_id: str
    #: Whether rank 0 serves torch's store for the program, as torchrun does. Its own would be on every address.
    serves_store: bool = False

    def __call__(self, worker: Worker) -> None:
        os.environ.update(self.variables)
        if self.serves_store:
            os.environ["TORCHELASTIC_USE_AGENT_STORE"] = "True"
            _store = serve_store(worker.place) if worker.place.rank == 0 else None
        run_id = worker.client.broadcast("started", self.run_id)
        survive_sigterm, has_asked = end_on_sigterm(), threading.Event()

        def when_asked() -> None:
            # A script that has its context can hear of a stop, and so gets the time to save.
            if not has_asked.is_set() and threading.current_thread() is threading.main_thread():
                has_asked.set()
                survive_sigterm()

        run_as(worker.context(self._checkpoints(worker), run_id), when_asked)
        if self.kind == "program":
            run_program(self.argv)
        else:
            become_script(self.argv, is_module=self.kind == "module")

    def _checkpoints(self, worker: Worker) -> CheckpointCalls:
        if self.checkpoint_root is None:
            return cast(CheckpointCalls, _NoCheckpoints())
        from .checkpoints.locations import Locations
        from .checkpoints.ranks import Checkpoints

        checkpoints = Checkpoints(plain_storage(), Locations(self.checkpoint_root), Keep(), worker)

        def finish() -> None:
            # After a stop signal a script's peers may be in a collective, and leave it only when this rank has gone.
            if not worker.client.was_signalled:
                checkpoints.finish()
            elif worker.place.rank == 0:
                checkpoints.await_saves()

        worker.last_steps.append(finish)
        return checkpoints


class _NoCheckpoints:
    """A temporary folder would take saves and then lose them, so every call is refused."""

    def __getattr__(self, name: str) -> NoReturn:
        raise DistributedError(
            "The script uses checkpoints, but they have no place. Add --checkpoint-dir with a folder or a URI."
        )


def plain_storage() -> "Storage":
    """A storage with fsspec's own settings and credentials."""
    from .checkpoints.storage import Storage

    return Storage(_filesystem)


def _filesystem(uri: str) -> Any:
    import fsspec

    protocol = fsspec.utils.get_protocol(uri)
    return fsspec.filesystem(protocol, **({"auto_mkdir": True} if protocol == "file" else {}))
