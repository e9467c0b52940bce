"""The interfaces that flytekit's and Flyte 2's adapters implement, so that shared code can run their tasks.

``TaskCall`` describes one call in the task process, and ``Values`` converts the outputs in a rank.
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
#: The values of Flyte's ``SimpleType`` for ``None``, and for dataclasses, pydantic models and most dicts.
_NONE, _STRUCT = 0, 9


@dataclass(frozen=True, kw_only=True)
class RankSettings:
    """The settings that every rank of a task call receives, under either Flyte SDK."""

    output_rank: int | str
    #: Whether the rank runs inside the task process itself, where the task is already loaded.
    in_place: bool
    #: Whether this local run has more or fewer hosts or ranks than the task declares. If so, an ``output_rank`` that is
    #: too high means the last rank.
    resized: bool
    #: Whether a launcher such as srun started several copies of this local run. By default, each copy would then write
    #: its output files to a different folder.
    has_copies: bool
    #: The fake placement that the context reports under ``setup_envars_for_testing()``, otherwise ``None``.
    pretended: Placement | None


@dataclass(kw_only=True)
class TaskCall(ABC):
    """One call of a distributed task. Each SDK has a subclass, which it fills in and passes to ``run_call()``."""

    #: The SDK-specific module that the fork server imports last, before it forks the ranks.
    preload: ClassVar[str]

    name: str
    #: The name of the module that defines the task's function.
    module: str
    config: Distributed
    storage: Storage
    #: The attempt's output prefix, or ``None`` in a local run.
    prefix: OutputPrefix | None
    #: Flyte's raw data prefix, under which the task's files are uploaded.
    raw_prefix: str
    #: A local scratch folder that no other task call uses.
    folder: Path
    has_deck: bool
    #: Each input's ``Literal`` message, and its hash. The hash covers a file's URI and not its content.
    inputs: dict[str, Any]
    input_hashes: dict[str, str]
    #: An id that stays the same when the SDK retries a local call, or ``None`` if the SDK does not retry.
    local_identity: str | None = None
    #: A future that is completed when the caller cancels the task.
    cancellation: "Future[None] | None" = None

    @abstractmethod
    def work(self, settings: RankSettings) -> Callable[[Worker], dict[str, str | None] | None]:
        """Returns the callable that each rank runs. On the output rank it returns ``{"outputs": PACKED_LITERALS}``."""

    @abstractmethod
    def default_locations(self) -> Locations:
        """Returns where the checkpoints go if the config has no ``checkpoint_dir``."""

    @abstractmethod
    def new_output_folder(self) -> str:
        """Returns the URI of a new, unused folder under the task's raw data prefix."""

    @abstractmethod
    def input_text(self, name: str) -> str:
        """Returns an input's value as the text that replaces ``{inputs.NAME}`` in ``checkpoint_dir``."""

    @abstractmethod
    def show_tab(self, title: str, html: str) -> None:
        """Adds a rank's tab to the deck, or replaces it."""

    @abstractmethod
    def live_deck(self, history: History) -> AbstractContextManager[None]:
        """Keeps the deck up to date during the block."""

    @abstractmethod
    def backend_advice(self) -> str:
        """Returns advice on what to enable in Flyte when it has started a multi-host task as one plain pod."""

    @abstractmethod
    def error_for(self, verdict: Verdict, own: BaseException | None) -> Exception:
        """Returns the exception that a failed local run raises.

        ``own`` is the exception that this process raised, if it was itself the rank that caused the failure.
        """

    def after_success(self, host_folder: Path) -> None:  # noqa: B027
        """A hook that runs after a successful job, once for each host that this process ran or simulated."""


@dataclass(frozen=True)
class OutputKind:
    """Classifies a task output by its declared Flyte type.

    ``is_list`` and ``is_frame`` look through ``Optional``. The fields about files and directories cover nested types
    too.
    """

    #: The output's ``LiteralType`` message, whose fields are the same in both versions of Flyte.
    declared: Any
    is_list: bool
    is_frame: bool
    is_optional: bool
    holds_files: bool
    may_hold_directories: bool
    #: Whether any part of the output is stored in a file, as pickles and data frames also are.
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
    """Converts and inspects a task's output values for one Flyte SDK. In each method, ``name`` names an output."""

    def __init__(self, task_name: str, kinds: dict[str, OutputKind], storage: Storage) -> None:
        self.task_name, self.kinds, self.storage = task_name, kinds, storage

    def is_tuple(self, returned: Any) -> bool:
        """Returns whether the function's return value is a tuple of outputs, rather than the single output itself."""
        return len(self.kinds) > 1

    @abstractmethod
    def encode(self, name: str, value: Any) -> bytes:
        """Converts an output's value to a serialised Flyte literal, which may upload its files."""

    @abstractmethod
    def decode(self, name: str, literal: bytes) -> Any: ...

    @abstractmethod
    def join_frames(self, part: "Part") -> Any:
        """Concatenates the ranks' data frames. Every rank calls this, and rank ``part.root`` gets the result."""

    @abstractmethod
    def content_of(self, value: Any) -> Any:
        """Returns the content by which a Flyte file, directory or data frame is compared between ranks.

        Returns ``NotImplemented`` for any other value.
        """

    @abstractmethod
    def is_directory(self, value: Any) -> bool: ...

    @abstractmethod
    def source_of(self, value: Any) -> tuple[Path | None, str | None]:
        """Returns the local folder and the uploaded URI of a directory that this task made. Either may be ``None``."""

    @abstractmethod
    def place_for_directory(self, chosen: str | None) -> str:
        """Returns the URI or absolute path for a merged output directory. ``chosen`` is the user's choice, if any."""

    @abstractmethod
    def directory_at(self, uri: str) -> Any: ...


def variants_of(declared: Any) -> list[Any]:
    """Returns the members of a Flyte union type other than ``None``, or the type itself if it is no union."""
    variants = declared.union_type.variants or [declared]
    return [each for each in variants if not (each.HasField("simple") and each.simple == _NONE)]


def is_directory(kind: Any) -> bool:
    return bool(kind.HasField("blob") and kind.blob.dimensionality == kind.blob.MULTIPART)


def _types_in(kind: Any) -> Iterator[Any]:
    yield kind
    inner = [getattr(kind, name) for name in ("collection_type", "map_value_type") if kind.HasField(name)]
    for each in (*inner, *kind.union_type.variants, *kind.structure.dataclass_type.values()):
        yield from _types_in(each)
