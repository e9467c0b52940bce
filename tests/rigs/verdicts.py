"""What Flyte makes of a finished job, by the rules of propeller 1.16."""

import fnmatch
from dataclasses import dataclass
from typing import Literal

from flyteidl.core.errors_pb2 import ContainerError, ErrorDocument
from flyteidl.core.literals_pb2 import LiteralMap

from tests.rigs.templates import plain_value

#: propeller's default for storage.limits.maxDownloadMBs.
_LARGEST_FILE = 2 * 1024 * 1024


@dataclass(frozen=True)
class Verdict:
    phase: Literal["succeeded", "retryable", "permanent"]
    #: What Flyte's console shows.
    message: str
    #: The output prefix at the moment when the job ended, as bytes by name.
    files: dict
    #: False if the job failed, so that Flyte read no file.
    was_read: bool = True

    @property
    def error(self):
        """The ContainerError in error.pb, also where Flyte does not read it."""
        return ErrorDocument.FromString(self.files["error.pb"]).error if "error.pb" in self.files else None

    @property
    def literals(self):
        assert self.phase == "succeeded", self.message
        return dict(LiteralMap.FromString(self.files["outputs.pb"]).literals)

    @property
    def outputs(self):
        return {name: plain_value(literal) for name, literal in self.literals.items()}


def judge(template, files, failure=None, aggregates=False):
    """``failure`` is the backend's own text if the job failed. Then no file is read.

    A backend that ``aggregates`` errors reads every error file, and takes the earliest.
    """
    if failure:
        return Verdict("retryable", failure, files, was_read=False)
    if documents := [files[name] for name in fnmatch.filter(files, "error*.pb" if aggregates else "error.pb")]:
        assert max(map(len, documents)) <= _LARGEST_FILE, "propeller cannot read an error file of this size."
        errors = [ErrorDocument.FromString(document).error for document in documents]
        error = min(errors, key=lambda each: each.timestamp.ToNanoseconds())
        return Verdict("retryable" if error.kind == ContainerError.RECOVERABLE else "permanent", error.message, files)
    if template.interface.outputs.variables:
        if "outputs.pb" not in files:
            return Verdict("retryable", "OutputsNotFound", files)
        if len(files["outputs.pb"]) > _LARGEST_FILE:
            return Verdict("permanent", "OutputSizeExceeded", files)
    return Verdict("succeeded", "", files)
