"""Flyte 2's files, directories, data frames and literals, for choosing and joining the ranks' values."""

import os
from collections.abc import Awaitable
from pathlib import Path
from typing import Any, TypeVar

from flyte.io import DataFrame, Dir, File
from flyte.models import NativeInterface, TaskContext
from flyte.syncify import syncify
from flyte.types import TypeEngine
from flyteidl2.core import literals_pb2

from ..adapter import frames
from ..adapter.fingerprints import content_at
from ..adapter.merging import Part
from ..adapter.output_types import OutputKind, Values
from ..checkpoints.locations import as_root
from ..checkpoints.storage import Storage

T = TypeVar("T")


def result_of(call: Awaitable[T]) -> T:
    """Awaits on the SDK's own loop, so that it does not matter whether this thread has one."""

    async def wait() -> T:
        return await call

    return syncify(wait)()


class Flyte2Values(Values):
    """Converts with the rank's ``context`` in force."""

    def __init__(self, task_name: str, interface: NativeInterface, context: TaskContext, storage: Storage) -> None:
        self._types, self._context = interface.outputs, context
        self._literal_types = {name: TypeEngine.to_literal_type(each) for name, each in self._types.items()}
        super().__init__(task_name, {name: OutputKind.of(each) for name, each in self._literal_types.items()}, storage)

    def encode(self, name: str, value: Any) -> bytes:
        literal = result_of(TypeEngine.to_literal(value, self._types[name], self._literal_types[name]))
        return bytes(literal.SerializeToString())

    def decode(self, name: str, literal: bytes) -> Any:
        return result_of(TypeEngine.to_python_value(literals_pb2.Literal.FromString(literal), self._types[name]))

    def join_frames(self, part: Part) -> Any:
        import pyarrow

        if not (parts := [self.decode(part.name, each) for each in part.gather_literals(part.value)]):
            return None
        if isinstance(parts[0], DataFrame):
            tables = [result_of(each.open(pyarrow.Table).all()) for each in parts]
            return DataFrame.wrap_df(frames.join_arrow(tables, may_be_pandas=True))
        is_arrow = isinstance(parts[0], pyarrow.Table)
        return frames.join_arrow(parts, may_be_pandas=False) if is_arrow else frames.join_pandas(parts)

    def content_of(self, value: Any) -> Any:
        return content_at(value.path) if isinstance(value, File | Dir) else NotImplemented

    def is_directory(self, value: Any) -> bool:
        return isinstance(value, Dir)

    def local_folder(self, value: Any) -> Path | None:
        return Path(value.path).absolute() if isinstance(value, Dir) and os.path.isdir(value.path) else None

    def folder_to_unite(self, value: Any) -> Path | None:
        """In a pod, ``Dir.from_local()`` has already uploaded each rank's folder to a place of its own."""
        return Path(value.download_sync()).absolute() if isinstance(value, Dir) else None

    def place_for_directory(self, chosen: str | None) -> str:
        return as_root(self._context.raw_data_path.get_random_remote_path())

    def directory_at(self, uri: str) -> Any:
        return Dir.from_existing_remote(uri)
