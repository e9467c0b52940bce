"""Every request of the checkpoint protocol: from a rank to the service on host 0, and from there to each uploader.

A request's type argument is the type of its answer. Both travel as JSON, and are checked on arrival.
"""

from collections.abc import Awaitable, Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any, Generic, Literal, TypeVar, cast, get_args

import msgspec

from ..config import Keep
from ..errors import DistributedError
from ..storage.listings import Listing
from . import retention
from .catalog import Entry, State
from .format import Folder, Labels

T = TypeVar("T")


@dataclass(frozen=True)
class Query:
    """What a rank asks for. It makes the query, and host 0's task process answers."""

    kind: Literal["latest", "best", "step", "tag", "all"] = "latest"
    #: The step or the tag.
    value: int | str | None = None

    def choose(self, newest_first: Sequence[Entry], keep: Keep) -> list[Entry]:
        """Returns the answer. It raises rather than let another checkpoint pass for the best one or for a step's."""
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


# From a rank to the service.


class FindCheckpoints(Request[list[Entry]]):
    """Waits for the saves in flight, and finds the checkpoints that the query means."""

    query: Query
    #: Names the call that the user's code has made. All ranks give the same name, and so get the same answer.
    call: str


class FileExists(Request[bool]):
    """Asks whether host 0 sees a file that this rank's host does not."""

    uri: str


class MarkDamaged(Request[None]):
    """Sets a checkpoint aside because the stored bytes of ``file`` are wrong."""

    uri: str
    file: str


class Export(Request[str]):
    """Copies a checkpoint to the task's outputs. The answer is the URI of the copy."""

    folder: Folder


class BeginSave(Request[int]):
    """Waits for room on the hosts' disks. The answer is the number by which the hosts know the new save."""

    step: int
    background: bool


class SubmitSave(Request[None]):
    """Says that all ranks have written their files. Unless it is in the background, the answer waits for the commit."""

    labels: Labels
    #: The URIs of the checkpoints that some rank still holds, which must not be removed.
    held: list[str]
    background: bool


class AbandonSave(Request[None]):
    """Says that the ranks will not finish writing."""


class AwaitSaves(Request[None]):
    """Waits for the saves in flight, and fails if one of them has failed."""


ToService = FindCheckpoints | FileExists | MarkDamaged | Export | BeginSave | SubmitSave | AbandonSave | AwaitSaves


# From the service to a host's uploader, in the order of their use. ``save`` is the number from ``BeginSave``.


class MakeRoom(Request[None]):
    """Removes the local files of all saves but those in flight."""

    in_flight: list[int]


class ListFiles(Request[Listing]):
    """Hashes the files that the host's ranks have written."""

    save: int


class ConfirmVisible(Request[None]):
    """Fails unless the host sees the folder that host 0 has made in the store."""

    folder: Folder
    host: str


class UploadFiles(Request[None]):
    """Uploads those of the host's files that no lower host has too."""

    save: int
    folder: Folder
    names: list[str]


class InterruptUpload(Request[None]):
    """Ends the upload, because another host's has failed."""

    save: int


class CheckUnchanged(Request[None]):
    """Fails if a file has changed since it was hashed."""

    save: int


class RetireSave(Request[None]):
    """Removes the save's local files, or keeps them as a cache of the checkpoint in ``keep_for``."""

    save: int
    keep_for: Folder | None


ToUploader = MakeRoom | ListFiles | ConfirmVisible | UploadFiles | InterruptUpload | CheckUnchanged | RetireSave


@dataclass(frozen=True)
class Host:
    """The service's way to one host's uploader."""

    name: str
    send: Callable[[ToUploader], Awaitable[Any]]

    async def ask(self, request: Request[T]) -> T:
        """Raises ``ClusterError`` if the host is lost, and ``DistributedError`` if the uploader has failed."""
        return request.read_answer(await self.send(cast(ToUploader, request)))
