"""Handles flytekit's files, directories, data frames and literals when the ranks' return values are merged."""

import os
import sys
from collections import Counter
from importlib import import_module
from pathlib import Path
from typing import Any

from flyteidl.core import literals_pb2
from flytekit import FlyteContext, FlyteDirectory, FlyteFile, PythonFunctionTask, StructuredDataset
from flytekit.core.type_engine import TypeEngine
from flytekit.models.literals import Literal

from ..task.outputs import Part, content_at, join_arrow, join_pandas
from ..task.sdk import OutputKind, Values
from .context import storage_of


def kinds_of(task: PythonFunctionTask[Any]) -> dict[str, OutputKind]:
    return {name: OutputKind.of(each.type.to_flyte_idl()) for name, each in task.interface.outputs.items()}


class FlytekitValues(Values):
    """Converts and inspects a rank's output values with flytekit's type engine."""

    def __init__(self, task: PythonFunctionTask[Any], ctx: FlyteContext) -> None:
        super().__init__(task.name, kinds_of(task), storage_of(ctx))
        self._task, self._ctx = task, ctx

    def is_tuple(self, returned: Any) -> bool:
        is_named = self._task.python_interface.output_tuple_name and isinstance(returned, tuple)
        return super().is_tuple(returned) or bool(is_named)

    def encode(self, name: str, value: Any) -> bytes:
        types = self._task.python_interface.outputs[name], self._task.interface.outputs[name].type
        literal: bytes = TypeEngine.to_literal(self._ctx, value, *types).to_flyte_idl().SerializeToString()
        return literal

    def decode(self, name: str, literal: bytes) -> Any:
        return TypeEngine.to_python_value(self._ctx, _literal(literal), self._task.python_interface.outputs[name])

    def join_frames(self, part: Part) -> Any:
        own, client = part.value, part.worker.client
        is_wrapped = isinstance(own, StructuredDataset)
        frame, pandas = own.dataframe if is_wrapped else own, sys.modules.get("pandas")
        form = {
            "is_pandas": bool(pandas and isinstance(frame, pandas.DataFrame)),
            "is_wrapped": is_wrapped,
            "destination": own.uri if is_wrapped and frame is not None else None,
        }
        forms = client.gather(f"described {part.name}", form, root=part.root)
        # If several ranks return data frames with the same destination URI, they would overwrite each other there. So
        # only the concatenated frame is written to that URI.
        named = Counter(each["destination"] for each in forms if each["destination"])
        shared = client.broadcast(f"placed {part.name}", [uri for uri in named if named[uri] > 1], root=part.root)
        if form["destination"] in shared:
            own = StructuredDataset(dataframe=frame)
        literals = [
            each.scalar.union.value if each.scalar.union else each for each in map(_literal, part.gather_literals(own))
        ]
        if not literals:
            return None
        parts = [TypeEngine.to_python_value(self._ctx, each, StructuredDataset) for each in literals]
        from_pandas, wrapped = (any(each[key] for each in forms) for key in ("is_pandas", "is_wrapped"))
        kind = import_module("pandas").DataFrame if from_pandas else import_module("pyarrow").Table
        tables = [each.open(kind).all() for each in parts]
        joined = join_pandas(tables) if from_pandas else join_arrow(tables, may_be_pandas=wrapped)
        if not wrapped and (from_pandas or type(joined) is type(own)):
            return joined
        return StructuredDataset(dataframe=joined, uri=next(iter(shared), None))

    @staticmethod
    def content_of(value: Any) -> Any:
        if isinstance(value, FlyteFile | FlyteDirectory):
            return value.remote_source or content_at(value.path)
        if not isinstance(value, StructuredDataset):
            return NotImplemented
        return value.dataframe if value.dataframe is not None else value.literal.uri if value.literal else value.uri

    def is_directory(self, value: Any) -> bool:
        return isinstance(value, FlyteDirectory)

    def source_of(self, value: Any) -> tuple[Path | None, str | None]:
        access = self._ctx.file_access
        path = str(value.remote_source or value.path if isinstance(value, FlyteDirectory) else value)
        if access.is_remote(path):
            return None, path.rstrip("/") if path.startswith(f"{access.raw_output_prefix.rstrip('/')}/") else None
        path = access.strip_file_header(path)
        return Path(path) if os.path.isdir(path) else None, None

    def place_for_directory(self, chosen: str | None) -> str:
        access = self._ctx.file_access
        target = chosen or access.get_random_remote_directory()
        return target.rstrip("/") if access.is_remote(target) else os.path.abspath(access.strip_file_header(target))

    def directory_at(self, uri: str) -> Any:
        return FlyteDirectory(uri, remote_directory=False)


def _literal(data: bytes) -> Literal:
    literal: Literal = Literal.from_flyte_idl(literals_pb2.Literal.FromString(data))
    return literal
