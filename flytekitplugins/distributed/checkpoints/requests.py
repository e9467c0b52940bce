"""The requests of the checkpoint protocol: from a rank to host 0 and to its own host, and from host 0 to each host.

A request's type argument is the type of its answer. Requests and answers travel as JSON, and are validated on arrival.
"""

from collections.abc import Awaitable, Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any, Generic, Literal, TypeVar, cast, get_args

import msgspec

from ..config import Keep
from ..errors import DistributedError
from ..storage.listings import Listing
from ..storage.parts import Span
from . import retention
from .catalog import Entry, State
from .format import Folder, Labels

T = TypeVar("T")


@dataclass(frozen=True)
class Query:
    """Says which checkpoints a rank asks for: the latest, the best, one by step or by tag, or all."""

    kind: Literal["latest", "best", "step", "tag", "all"] = "latest"
    #: The step or the tag to look for, if ``kind`` is "step" or "tag".
    value: int | str | None = None
    #: The series to look in. A query for all checkpoints gets those of every series.
    series: str | None = None

    def choose(self, newest_first: Sequence[Entry], keep: Keep) -> list[Entry]:
        """Returns the complete checkpoints that match the query.

        If the best checkpoint or the requested step's is damaged, it raises ``DistributedError`` and offers no other.
        """
        newest_first = [each for each in newest_first if self.kind == "all" or self.covers(each.folder)]
        found = self._among([each for each in newest_first if each.counts], keep)
        if self.kind == "best" or (self.kind == "step" and not found):
            damaged = [replace(each, state=State.WHOLE) for each in newest_first if each.state is State.DAMAGED]
            for rival in {each.folder for each in self._among([*damaged, *found], keep)} - {
                each.folder for each in found
            }:
                raise DistributedError(
                    f"The {'best checkpoint' if self.kind == 'best' else f'checkpoint of step {self.value}'}, at "
                    f"{rival.uri}, is damaged. Restore that folder with its manifest, or remove it to go on without it."
                )
        return found

    def decisive(self, newest_first: Sequence[Entry], keep: Keep) -> list[Folder]:
        """Returns the checkpoints on which :meth:`choose` turns: those that it returns, and the damaged ones."""
        entries = [each for each in newest_first if self.kind == "all" or self.covers(each.folder)]
        chosen = self._among([each for each in entries if each.counts], keep)
        return [each.folder for each in (*chosen, *(each for each in entries if each.state is State.DAMAGED))]

    def covers(self, folder: Folder) -> bool:
        return folder.series == self.series

    def _among(self, newest_first: Sequence[Entry], keep: Keep) -> list[Entry]:
        match self.kind:
            case "all":
                return list(reversed(newest_first))
            case "best":
                return [best] if (best := retention.best(newest_first, keep)) else []
            case "step":
                return [each for each in newest_first if each.folder.step == self.value][:1]
            case "tag":
                return [each for each in newest_first if each.labels.tag == self.value][:1]
        return list(newest_first[:1])


class Request(msgspec.Struct, Generic[T], tag=True):
    def read_answer(self, value: object) -> T:
        (kind,) = get_args(vars(type(self))["__orig_bases__"][0])
        return cast(T, msgspec.convert(value, kind))


# Requests from a rank to the checkpoint service on host 0.


class FindCheckpoints(Request[list[Entry]]):
    """Asks host 0 to wait for the saves in flight, and then to find the checkpoints that match the query."""

    query: Query
    #: Identifies the user's load call. All ranks send the same id for the same call, and so get the same answer.
    call: str


class FileExists(Request[bool]):
    """Asks whether host 0 can see a file in the store that this rank's host cannot see."""

    uri: str


class MarkDamaged(Request[None]):
    """Asks host 0 to mark a checkpoint as damaged, because the stored bytes of ``file`` are wrong."""

    uri: str
    file: str


class Export(Request[str]):
    """Asks host 0 to copy a checkpoint to the task's outputs. The answer is the URI of the copy."""

    folder: Folder


class BeginSave(Request[int]):
    """Asks host 0 to begin a save once few enough saves are in flight. The answer is the new save's number."""

    step: int
    background: bool
    series: str | None = None


class SubmitSave(Request[None]):
    """Reports that all ranks have written their files. Unless ``background`` is set, the answer follows the commit."""

    labels: Labels
    #: The URIs of the checkpoints that some rank still holds, which must not be removed.
    held: list[str]
    background: bool


class AbandonSave(Request[None]):
    """Reports that the ranks will not finish writing the checkpoint that they have begun."""


class AwaitSaves(Request[None]):
    """Asks host 0 to wait for the saves in flight. The request fails if one of the saves has failed."""


class AwaitDueSave(Request[None]):
    """Asks host 0 to wait until a save is due. In place of an answer, the coordinator tells all ranks."""

    turn: int
    #: The seconds to wait, or ``None`` to follow ``save_interval()``.
    seconds: float | None


ToService = (
    FindCheckpoints
    | FileExists
    | MarkDamaged
    | Export
    | BeginSave
    | SubmitSave
    | AbandonSave
    | AwaitSaves
    | AwaitDueSave
)


# Requests from a rank to its own host's downloader. ``into`` is a local folder.


class IsVisible(Request[bool]):
    """Asks whether the host can see a checkpoint's manifest."""

    folder: Folder


class ReadManifest(Request[Listing]):
    """Asks for the sizes and checksums of a checkpoint's files."""

    folder: Folder


class FetchFiles(Request[None]):
    """Asks the host to download whole files of a checkpoint, and to verify their checksums."""

    folder: Folder
    files: Listing
    into: str


class FetchSpans(Request[None]):
    """Asks the host to download byte ranges of one file into a local file of the same name."""

    folder: Folder
    name: str
    spans: list[Span]
    into: str
    #: All the bytes that the rank is loading, for the error if the disk is full.
    needed: int


ToDownloader = IsVisible | ReadManifest | FetchFiles | FetchSpans


# Requests from the service to a host's uploader, in the order in which a save uses them. ``save`` is the number that
# ``BeginSave`` returned.


class MakeRoom(Request[None]):
    """Asks a host to delete the local files of all saves except those in flight. The answer follows the deletion."""

    in_flight: list[int]


class ListFiles(Request[tuple[Listing, list[str]]]):
    """Asks a host for the sizes of the files that its ranks have written, and for the shards that these name."""

    save: int


class ConfirmVisible(Request[None]):
    """Asks a host to confirm that it can see the checkpoint folder that host 0 has made in the store."""

    folder: Folder
    host: str


class UploadFiles(Request[Listing]):
    """Asks a host to upload the named files, and for the checksums of all its files.

    A file that several hosts have is uploaded by the first.
    """

    save: int
    folder: Folder
    names: list[str]


class InterruptUpload(Request[None]):
    """Asks a host to cancel its upload of a checkpoint, because another host's upload has failed."""

    save: int


class CheckUnchanged(Request[None]):
    """Asks a host to confirm that no checkpoint file has changed since it was listed."""

    save: int


class RetireSave(Request[None]):
    """Asks a host to delete a save's local files, or to keep them as a cache of the checkpoint ``keep_for``."""

    save: int
    keep_for: Folder | None


class ExportFiles(Request[None]):
    """Asks a host to copy its share of a checkpoint's files to the task's outputs."""

    folder: Folder
    files: Listing
    destination: str


class InterruptExport(Request[None]):
    """Asks a host to cancel its share of an export, if that is still running."""

    folder: Folder


ToUploader = (
    MakeRoom
    | ListFiles
    | ConfirmVisible
    | UploadFiles
    | InterruptUpload
    | CheckUnchanged
    | RetireSave
    | ExportFiles
    | InterruptExport
)


@dataclass(frozen=True)
class Host:
    """The checkpoint service's connection to one host's uploader."""

    name: str
    send: Callable[[ToUploader], Awaitable[Any]]

    async def ask(self, request: Request[T]) -> T:
        """Sends a request to the host's uploader, and returns the answer.

        Raises ``ClusterError`` if the host is lost, and ``DistributedError`` if the uploader has failed.
        """
        return request.read_answer(await self.send(cast(ToUploader, request)))
