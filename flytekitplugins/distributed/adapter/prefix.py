"""An attempt's output prefix: the files from which Flyte learns how the attempt ended."""

import secrets
import tempfile
import time
from abc import ABC, abstractmethod
from dataclasses import dataclass, replace
from itertools import chain, repeat
from pathlib import Path
from typing import ClassVar

from google.protobuf.message import DecodeError

from ..checkpoints import layout
from ..checkpoints.failures import explained
from ..checkpoints.layout import Origin
from ..checkpoints.locations import Locations
from ..checkpoints.notices import RENEWAL_SECONDS, Notice, await_save
from ..checkpoints.storage import Storage
from ..concurrency import Periodic
from ..diagnosis.faults import of_join_timeout
from ..diagnosis.verdict import Verdict
from ..errors import ClusterError
from .prefix_rules import Stored

_OUTPUTS, _ERROR, _NOTICE, _POINTER = "outputs.pb", "error.pb", "finishing.json", "checkpoints.json"
_SECRET = "secret.json"


@dataclass(frozen=True)
class Prefix(ABC):
    """One attempt's output prefix in the store, as a task process reads and writes it."""

    uri: str
    storage: Storage
    attempt: int = 0
    #: What the attempts' prefixes have in common, if each ends in its attempt's number.
    node: str | None = None

    #: The file with the task's page, and the number in which the first attempt's prefix ends.
    page: ClassVar[str]
    first_number: ClassVar[int]

    @abstractmethod
    def _stored_beside(self, outputs: bytes) -> list[str]:
        """The URIs of the large values that the outputs refer to. Raises ``DecodeError`` if they are damaged."""

    @abstractmethod
    def _error_document(self, verdict: Verdict) -> bytes:
        """The SDK's own document would begin with a traceback of the plugin, and hold the text twice."""

    def earlier(self) -> list["Prefix"]:
        """Those of the earlier attempts, newest first."""
        attempts = reversed(range(self.attempt)) if self.node else ()
        return [replace(self, uri=self._uri_of(attempt), attempt=attempt) for attempt in attempts]

    def hurried(self, patience: float) -> "Prefix":
        return replace(self, storage=self.storage.hurried(patience))

    def look(self) -> Stored:
        names = self.storage.names(self.uri)
        return Stored(_OUTPUTS in names and self.whole_result() is not None, any(map(_is_error, names)))

    def whole_result(self) -> bytes | None:
        """The bytes of the outputs, unless they or a large value that is stored beside them are missing."""
        if (data := self.storage.read(f"{self.uri}/{_OUTPUTS}")) is None:
            return None
        try:
            beside = self._stored_beside(data)
        except DecodeError:
            return None
        return data if all(self.storage.size(uri) for uri in beside) else None

    def announce_result(self, grace: float) -> None:
        """Tells the next attempt, until this process exits, that a result is on its way. It does not block."""
        notice = Notice(self.storage, Origin(run=""), grace)
        notice.stop()

        def keep_posted() -> None:
            notice.renew() if notice.uri else notice.post(f"{self.uri}/{_NOTICE}")

        # A failure is not reported, since without the notice the next attempt only does more work.
        Periodic(keep_posted, chain([0], repeat(RENEWAL_SECONDS)))

    def await_result(self) -> bytes | None:
        """Like :meth:`whole_result`, but waits for a result that the attempt has announced."""
        if (result := self.whole_result()) is not None:
            return result
        await_save(self.storage, f"{self.uri}/{_NOTICE}", None, until=lambda: self.whole_result() is not None)
        return self.whole_result()

    def adopt(self, earlier: "Prefix", result: bytes) -> None:
        if self.storage.size(deck := f"{earlier.uri}/{self.page}"):
            with tempfile.TemporaryDirectory() as folder:  # The store takes the content type from a file's name.
                self.storage.download(deck, Path(folder, self.page))
                self.storage.upload(Path(folder, self.page), f"{self.uri}/{self.page}")
        self.storage.write(f"{self.uri}/{_OUTPUTS}", result)

    def clear(self) -> None:
        for name in self.storage.names(self.uri):
            if name == _OUTPUTS or _is_error(name):
                self.storage.remove(f"{self.uri}/{name}")

    def store(self, verdict: Verdict) -> None:
        self.storage.write(f"{self.uri}/{_ERROR}", self._error_document(verdict))

    def secret(self, *, is_host_0: bool, join_timeout: float) -> str:
        """Returns a random value that only this attempt's hosts know. Host 0 makes it, and the others wait for that."""
        uri, deadline = f"{self.uri}/{_SECRET}", time.monotonic() + join_timeout
        with explained(f"share the job's secret through {uri}", checkpoints=False):
            while (data := self.storage.read(uri)) is None:
                if is_host_0:
                    self.storage.write(uri, layout.FORMAT.encode(secret=secrets.token_hex(32)))
                elif time.monotonic() < deadline:
                    time.sleep(0.5)
                else:
                    raise ClusterError(of_join_timeout("Host 0 did not start", join_timeout).summary, retryable=True)
            return str(layout.FORMAT.decode(uri, data, secret=str)["secret"])

    def locations(self, root: str, previous: str | None) -> Locations:
        """For checkpoints in ``root``. ``previous`` is the last attempt's root, or that of a recovered execution."""
        # Raw prefixes are sharded by a hash, but output prefixes are numbered, so that is where the pointers go.
        return Locations(
            root,
            previous=previous if self.attempt else None,
            recovered=None if self.attempt else previous,
            pointer=f"{self.uri}/{_POINTER}",
            earlier_pointers=tuple(f"{each.uri}/{_POINTER}" for each in self.earlier()),
            next_pointer=self.node and f"{self._uri_of(self.attempt + 1)}/{_POINTER}",
        )

    def _uri_of(self, attempt: int) -> str:
        return f"{self.node}/{self.first_number + attempt}"


def _is_error(name: str) -> bool:
    """With Flyte's error aggregation, flytekit adds a random suffix to the name."""
    return name.startswith("error") and name.endswith(".pb")
