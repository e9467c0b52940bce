"""An attempt's output prefix as flytekit names it and as Flyte 1 reads it."""

import os

from flyteidl.core import errors_pb2, execution_pb2, literals_pb2
from flytekit import FlyteContext
from flytekit.deck.deck import DECK_FILE_NAME

from ..adapter.prefix import Prefix
from ..diagnosis.verdict import Verdict
from . import internals
from .state import params_of, storage_of


class FlytekitPrefix(Prefix):
    """The prefix of a task process under pyflyte-execute."""

    page, first_number = DECK_FILE_NAME, 0

    @classmethod
    def of(cls, ctx: FlyteContext) -> "FlytekitPrefix":
        params, number = params_of(ctx), os.environ.get("FLYTE_ATTEMPT_NUMBER", "")
        uri = internals.output_prefix(params)
        node, _, last = uri.rpartition("/")
        # The legacy map task appends an element's index, which may happen to equal the attempt's number.
        is_numbered = last == number and uri == params.output_metadata_prefix.rstrip("/")
        return cls(uri, storage_of(ctx), int(number) if number.isdecimal() else 0, node if is_numbered else None)

    def _stored_beside(self, outputs: bytes) -> list[str]:
        literals = literals_pb2.LiteralMap.FromString(outputs).literals.values()
        return [each.offloaded_metadata.uri for each in literals if each.HasField("offloaded_metadata")]

    def _error_document(self, verdict: Verdict) -> bytes:
        cause, kinds = verdict.cause, errors_pb2.ContainerError
        default_code = "USER:Recoverable" if cause.retryable else "USER:RuntimeError"
        error = errors_pb2.ContainerError(
            code=(cause.exception or {}).get("code") or default_code,
            message=verdict.text_with_last_lines,
            kind=kinds.RECOVERABLE if cause.retryable else kinds.NON_RECOVERABLE,
            origin=execution_pb2.ExecutionError.USER,
            worker=cause.host or "",
        )
        error.timestamp.GetCurrentTime()
        document: bytes = errors_pb2.ErrorDocument(error=error).SerializeToString()
        return document
