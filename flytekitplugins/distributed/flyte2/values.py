"""Handles Flyte 2's files, directories, data frames and literals when the ranks' return values are merged."""

import os
from collections.abc import Awaitable, Mapping
from pathlib import Path
from typing import Any, TypeVar

from flyte.io import DataFrame, Dir, File
from flyte.models import NativeInterface, TaskContext
from flyte.syncify import syncify
from flyte.types import TypeEngine
from flyteidl2.core import literals_pb2

from ..storage.files import Storage, as_root
from ..task.outputs import Part, content_at, join_arrow, join_pandas
from ..task.sdk import OutputKind, Values

T = TypeVar("T")


def result_of(call: Awaitable[T]) -> T:
    """Runs an awaitable on Flyte 2's background loop and returns its result, whether or not this thread has a loop."""

    async def wait() -> T:
        return await call

    return syncify(wait)()


class Flyte2Values(Values):
    """Converts and inspects a rank's output values with Flyte 2's type engine. The rank's context must be active."""

    def __init__(
        self,
        task_name: str,
        interface: NativeInterface,
        context: TaskContext,
        storage: Storage,
        uploads: Mapping[str, str],
    ) -> None:
        """``uploads`` maps the URI of each folder that this rank has uploaded to its local path."""
        self._types, self._context, self._uploads = interface.outputs, context, uploads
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
            return DataFrame.wrap_df(join_arrow(tables, may_be_pandas=True))
        is_arrow = isinstance(parts[0], pyarrow.Table)
        return join_arrow(parts, may_be_pandas=False) if is_arrow else join_pandas(parts)

    def content_of(self, value: Any) -> Any:
        if not isinstance(value, File | Dir):
            return NotImplemented
        # Each rank uploads its own copy of a file to a different URI, so the contents are compared.
        if isinstance(value, File) and self.source_of(value.path)[1]:
            return content_at(value.download_sync())
        return content_at(value.path)

    def is_directory(self, value: Any) -> bool:
        return isinstance(value, Dir)

    def source_of(self, value: Any) -> tuple[Path | None, str | None]:
        path = str(value.path if isinstance(value, Dir) else value).rstrip("/")
        if "://" not in path:
            return Path(path) if os.path.isdir(path) else None, None
        if path in self._uploads:  # In a pod, Dir.from_local() uploads the folder immediately.
            return Path(self._uploads[path]), path
        return None, path if path.startswith(self._context.raw_data_path.path) else None

    def place_for_directory(self, chosen: str | None) -> str:
        return as_root(self._context.raw_data_path.get_random_remote_path())

    def directory_at(self, uri: str) -> Any:
        return Dir.from_existing_remote(uri)
