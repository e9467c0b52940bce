"""What the shared code needs of a Flyte SDK in order to run one call of a task."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from concurrent.futures import Future
from contextlib import AbstractContextManager
from dataclasses import dataclass
from pathlib import Path
from typing import Any, ClassVar

from ..checkpoints.locations import Locations
from ..checkpoints.storage import Storage
from ..config import Distributed
from ..diagnosis.verdict import Verdict
from ..monitor.history import History
from ..runtime.job import Worker
from .function import RankSettings
from .prefix import Prefix


@dataclass(kw_only=True)
class TaskCall(ABC):
    """One call of a distributed task. Each SDK has a subclass, which it fills in and passes to ``run_call()``."""

    #: The module that the fork server imports last.
    preload: ClassVar[str]

    name: str
    #: The name of the function's module.
    module: str
    config: Distributed
    storage: Storage
    #: The attempt's output prefix, or ``None`` in a local run.
    prefix: Prefix | None
    #: Where the task's files go in the store.
    raw_prefix: str
    #: A local folder that is this call's alone.
    folder: Path
    has_deck: bool
    asks_for_gpus: bool
    #: Each input's ``Literal`` message, and a hash of it in which a file counts by its URI.
    inputs: dict[str, Any]
    input_hashes: dict[str, str]
    #: For a local run that its SDK may retry, a text that is the same in each try.
    local_identity: str | None = None
    #: Is set if the caller no longer wants the result.
    cancellation: "Future[None] | None" = None

    @abstractmethod
    def work(self, settings: RankSettings) -> Callable[[Worker], dict[str, str | None] | None]:
        """Returns what each rank runs. On one of them, that returns ``{"outputs": PACKED_LITERALS}``."""

    @abstractmethod
    def default_locations(self) -> Locations:
        """Returns where the checkpoints go if the config has no ``checkpoint_dir``."""

    @abstractmethod
    def new_output_folder(self) -> str:
        """Returns an unused folder among the task's outputs."""

    @abstractmethod
    def input_text(self, name: str) -> str:
        """Returns what replaces ``{inputs.NAME}`` in ``checkpoint_dir``."""

    @abstractmethod
    def show_tab(self, title: str, html: str) -> None:
        """Adds a rank's tab to the deck, or replaces it."""

    @abstractmethod
    def live_deck(self, history: History) -> AbstractContextManager[None]:
        """Keeps the deck up to date during the block."""

    @abstractmethod
    def backend_advice(self) -> str:
        """Returns what the backend lacks if it has started a task of several hosts as one plain pod."""

    @abstractmethod
    def error_for(self, verdict: Verdict, own: BaseException | None) -> Exception:
        """Returns what a failed local run raises. ``own`` is this process's exception, if it was the blamed rank."""

    def after_success(self, host_folder: Path) -> None:  # noqa: B027
        """Is called for each of this process's hosts, once its ranks have exited."""
