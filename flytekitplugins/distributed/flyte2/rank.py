"""Runs a Flyte 2 task in a rank: enters its context, converts the inputs, calls it, and converts the result."""

import base64
import secrets
import tempfile
from collections.abc import Callable
from dataclasses import dataclass, fields, replace
from pathlib import Path
from typing import Any

import flyte
from flyte.models import RawDataPath, TaskContext

from ..context import DISTRIBUTED_TRAINING_CONTEXT_KEY, running_as
from ..errors import DistributedError
from ..runtime.rank.worker import Worker
from ..task.rank import ELSEWHERE, FunctionCall
from ..task.sdk import RankSettings
from ..task.task_loader import Reference
from . import private_api
from .storage import storage_with
from .values import Flyte2Values, result_of

#: The fields of ``TaskContext`` that each rank creates for itself, instead of copying them from the task process.
_NOT_CARRIED = ("report", "data", "output_path")


def carried_from(context: TaskContext) -> dict[str, Any]:
    names = [each.name for each in fields(context) if each.name not in _NOT_CARRIED and not each.name.startswith("_")]
    return {name: getattr(context, name) for name in names}


def _own_part_of(raw: RawDataPath) -> RawDataPath:
    """Returns a unique raw data path for this rank's uploads.

    Flyte 2 names uploads with ``random``, so ranks that set the same seed would overwrite each other's files.
    """
    return replace(raw, path=f"{raw.path.rstrip('/')}/{secrets.token_hex(8)}")


class _RankReport(private_api.Report):
    """A rank's Flyte report. Flushing it sends its tabs to host 0, which alone writes the task's report."""

    send: Callable[[dict[str, str]], None]

    def get_final_report(self) -> str:
        self.send({name: tab.get_html() for name, tab in self.tabs.items() if tab.content})
        return ""


@dataclass(frozen=True, kw_only=True)
class Flyte2Work:
    """The picklable callable that each rank runs for one call of a Flyte 2 task."""

    reference: Reference
    settings: RankSettings
    inputs: bytes
    #: The fields of the task process's ``TaskContext`` from which each rank builds its own.
    carried: dict[str, Any]
    storage_settings: Any
    has_report: bool

    def __call__(self, worker: Worker) -> dict[str, str | None] | None:
        if not self.settings.in_place:
            private_api.resume_background_loop()
            flyte.init(storage=self.storage_settings, root_dir=Path.cwd())
        task, storage = self.reference.load(), storage_with(self.storage_settings)
        call, report = FunctionCall(self.settings, worker, storage), _RankReport(task.name)
        report.send = worker.client.send_tabs
        worker.folder.mkdir(parents=True, exist_ok=True)
        context = TaskContext(
            **{**self.carried, "raw_data_path": _own_part_of(self.carried["raw_data_path"])},
            report=report,
            data={DISTRIBUTED_TRAINING_CONTEXT_KEY: call.context},
            # Flushing a rank's report writes an empty page to output_path. A scratch folder keeps that page from
            # overwriting the task's real report.
            output_path=tempfile.mkdtemp(prefix="rank-", dir=worker.folder),
        )
        with running_as(call.context), private_api.entering(context), private_api.noting_uploads() as uploads:
            try:
                value = call.run(task.func, result_of(private_api.to_inputs(task.interface, self.inputs)))
            except Exception as error:
                if "Controller is not initialized" not in str(error):
                    raise
                raise DistributedError(
                    "A rank has called another task, which every rank would then run. Call it from the parent task, "
                    "or run its code in this rank with TASK.forward(...)."
                ) from error
            finally:
                if self.has_report:
                    report.get_final_report()
            sdk = Flyte2Values(task.name, task.interface, context, storage, uploads)
            if (value := call.choose(value, sdk)) is ELSEWHERE:
                return None
            outputs = result_of(private_api.from_outputs(task.interface, value, task.name))
            return {"outputs": base64.b64encode(outputs).decode()}
