"""What choosing and joining the ranks' return values needs to know of an SDK's types."""

from abc import ABC, abstractmethod
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

from ..checkpoints.storage import Storage

if TYPE_CHECKING:
    from .merging import Part

_PICKLE = "PythonPickle"
#: The simple types of ``None``, and of dataclasses, models and most dicts.
_NONE, _STRUCT = 0, 9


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
