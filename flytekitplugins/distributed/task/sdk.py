"""What a Flyte SDK supplies so that the shared code can run its tasks.

``TaskCall`` is its side of a call in the task process, and ``Values`` converts the outputs in a rank.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from concurrent.futures import Future
from contextlib import AbstractContextManager
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any, ClassVar

from ..checkpoints.locations import Locations
from ..config import Distributed
from ..diagnosis.verdict import Verdict
from ..monitor.history import History
from ..placement import Placement
from ..runtime.rank.worker import Worker
from ..storage.files import Storage
from .output_prefix import OutputPrefix

if TYPE_CHECKING:
    from .outputs import Part

_PICKLE = "PythonPickle"
#: The simple types of ``None``, and of dataclasses, models and most dicts.
_NONE, _STRUCT = 0, 9


@dataclass(frozen=True, kw_only=True)
class RankSettings:
    """What the ranks of one call are told, whatever the SDK. The task process makes it."""

    output_rank: int | str
    #: Whether the task process is itself the rank, and so has the task loaded.
    in_place: bool
    #: Whether this is a local run in another shape than the task's, which may lack ``output_rank``.
    resized: bool
    #: Whether each task process is a local run of its own, with its own idea of where files go.
    has_copies: bool
    #: What the context says in place of the truth, under setup_envars_for_testing().
    pretended: Placement | None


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
    prefix: OutputPrefix | None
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


@dataclass(frozen=True)
class OutputKind:
    """An output's declared type. The first two look past ``Optional``, and the last three at any depth."""

    #: The ``LiteralType`` message, whose fields are the same in both versions of Flyte.
    declared: Any
    is_list: bool
    is_frame: bool
    is_optional: bool
    holds_files: bool
    may_hold_directories: bool
    #: Whether any part of a value is kept in a file, which a pickle and a data frame also are.
    is_file_backed: bool

    @classmethod
    def of(cls, declared: Any) -> "OutputKind":
        variants, inner, present = declared.union_type.variants, list(_types_in(declared)), variants_of(declared)
        kind = present[0] if len(present) == 1 else declared
        return cls(
            declared=declared,
            is_list=kind.HasField("collection_type"),
            is_frame=kind.HasField("structured_dataset_type"),
            is_optional=len(present) < len(variants),
            holds_files=any(each.HasField("blob") and each.blob.format != _PICKLE for each in inner),
            may_hold_directories=any(is_directory(each) or each.simple == _STRUCT for each in inner),
            is_file_backed=any(
                each.WhichOneof("type") in ("blob", "schema", "structured_dataset_type") for each in inner
            ),
        )


class Values(ABC):
    """One task's outputs, in a rank. ``name`` is that of an output."""

    def __init__(self, task_name: str, kinds: dict[str, OutputKind], storage: Storage) -> None:
        self.task_name, self.kinds, self.storage = task_name, kinds, storage

    def is_tuple(self, returned: Any) -> bool:
        """Whether the function's value has an element for each output, rather than being the only one."""
        return len(self.kinds) > 1

    @abstractmethod
    def encode(self, name: str, value: Any) -> bytes:
        """A serialised literal. Making it may upload files."""

    @abstractmethod
    def decode(self, name: str, literal: bytes) -> Any: ...

    @abstractmethod
    def join_frames(self, part: "Part") -> Any:
        """Called on every rank. Returns the whole on ``part.root``."""

    @abstractmethod
    def content_of(self, value: Any) -> Any:
        """What a file, a directory or a frame of the SDK's is compared by. ``NotImplemented`` for any other value."""

    @abstractmethod
    def is_directory(self, value: Any) -> bool: ...

    @abstractmethod
    def source_of(self, value: Any) -> tuple[Path | None, str | None]:
        """For a directory that this task has made: its local folder, and its URI if it is in the store already."""

    @abstractmethod
    def place_for_directory(self, chosen: str | None) -> str:
        """The URI or absolute path of a united directory, for which a rank may have chosen one."""

    @abstractmethod
    def directory_at(self, uri: str) -> Any: ...


def variants_of(declared: Any) -> list[Any]:
    """The types other than ``None`` that a value of the declared type may have."""
    variants = declared.union_type.variants or [declared]
    return [each for each in variants if not (each.HasField("simple") and each.simple == _NONE)]


def is_directory(kind: Any) -> bool:
    return bool(kind.HasField("blob") and kind.blob.dimensionality == kind.blob.MULTIPART)


def _types_in(kind: Any) -> Iterator[Any]:
    yield kind
    inner = [getattr(kind, name) for name in ("collection_type", "map_value_type") if kind.HasField(name)]
    for each in (*inner, *kind.union_type.variants, *kind.structure.dataclass_type.values()):
        yield from _types_in(each)
