"""An attempt's output prefix: the files from which Flyte learns how the attempt ended."""

import os
import tempfile
import threading
import time
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path

from flyteidl.core import errors_pb2, execution_pb2, literals_pb2
from flytekit import FlyteContext
from flytekit.core.constants import ERROR_FILE_NAME, OUTPUT_FILE_NAME
from flytekit.deck.deck import DECK_FILE_NAME
from google.protobuf.message import DecodeError

from ..checkpoints.layout import Origin
from ..checkpoints.notices import RENEWAL_SECONDS, Notice, await_save
from ..checkpoints.storage import Storage
from ..diagnosis.verdict import Verdict
from . import internals
from .prefix_rules import Stored
from .state import params_of, storage_of

_NOTICE = "finishing.json"


@dataclass(frozen=True)
class Prefix:
    """One attempt's output prefix in the store, as a task process reads and writes it."""

    uri: str
    storage: Storage
    attempt: int = 0
    #: What the attempts' prefixes have in common, if each ends in its attempt's number.
    node: str | None = None

    @classmethod
    def of(cls, ctx: FlyteContext) -> "Prefix":
        params, number = params_of(ctx), os.environ.get("FLYTE_ATTEMPT_NUMBER", "")
        uri = internals.output_prefix(params)
        node, _, last = uri.rpartition("/")
        # The legacy map task appends an element's index, which may happen to equal the attempt's number.
        is_numbered = last == number and uri == params.output_metadata_prefix.rstrip("/")
        return cls(uri, storage_of(ctx), int(number) if number.isdecimal() else 0, node if is_numbered else None)

    def earlier(self) -> list["Prefix"]:
        """Those of the earlier attempts, newest first."""
        attempts = reversed(range(self.attempt)) if self.node else ()
        return [replace(self, uri=f"{self.node}/{attempt}", attempt=attempt) for attempt in attempts]

    def hurried(self, patience: float) -> "Prefix":
        return replace(self, storage=self.storage.hurried(patience))

    def look(self) -> Stored:
        names = self.storage.names(self.uri)
        return Stored(OUTPUT_FILE_NAME in names and self.whole_result() is not None, any(map(_is_error, names)))

    def whole_result(self) -> bytes | None:
        """The bytes of the outputs, unless they or a large value that flytekit stores beside them are missing."""
        if (data := self.storage.read(f"{self.uri}/{OUTPUT_FILE_NAME}")) is None:
            return None
        try:
            literals = literals_pb2.LiteralMap.FromString(data).literals.values()
        except DecodeError:
            return None
        beside = [each.offloaded_metadata.uri for each in literals if each.HasField("offloaded_metadata")]
        return data if all(self.storage.size(uri) for uri in beside) else None

    def announce_result(self, grace: float) -> None:
        """Tells the next attempt, until this process exits, that a result is on its way. It does not block."""
        notice = Notice(self.storage, Origin(run=""), grace)
        notice.stop()

        def keep_posted() -> None:
            with suppress(Exception):  # Without the notice, the next attempt only does more work.
                notice.post(f"{self.uri}/{_NOTICE}")
            while notice.uri:
                time.sleep(RENEWAL_SECONDS)
                notice.renew()

        threading.Thread(target=keep_posted, name="result-notice", daemon=True).start()

    def await_result(self) -> bytes | None:
        """Like :meth:`whole_result`, but waits for a result that the attempt has announced."""
        if (result := self.whole_result()) is not None:
            return result
        await_save(self.storage, f"{self.uri}/{_NOTICE}", None, until=lambda: self.whole_result() is not None)
        return self.whole_result()

    def adopt(self, earlier: "Prefix", result: bytes) -> None:
        if self.storage.size(deck := f"{earlier.uri}/{DECK_FILE_NAME}"):
            with tempfile.TemporaryDirectory() as folder:  # The store takes the content type from a file's name.
                self.storage.download(deck, Path(folder, DECK_FILE_NAME))
                self.storage.upload(Path(folder, DECK_FILE_NAME), f"{self.uri}/{DECK_FILE_NAME}")
        self.storage.write(f"{self.uri}/{OUTPUT_FILE_NAME}", result)

    def clear(self) -> None:
        for name in self.storage.names(self.uri):
            if name == OUTPUT_FILE_NAME or _is_error(name):
                self.storage.remove(f"{self.uri}/{name}")

    def store(self, verdict: Verdict) -> None:
        """flytekit's own document would begin with a traceback of the plugin, and hold the text twice."""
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
        self.storage.write(f"{self.uri}/{ERROR_FILE_NAME}", errors_pb2.ErrorDocument(error=error).SerializeToString())


def _is_error(name: str) -> bool:
    """With Flyte's error aggregation, flytekit adds a random suffix to the name."""
    return name.startswith("error") and name.endswith(".pb")
