"""The stored form of checkpoints. docs/failures.md describes it."""

import json
import re
import secrets
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path, PurePosixPath
from typing import Any

from flytekit.core.data_persistence import FileAccessProvider

from ...diagnosis.faults import name_some
from ...errors import DistributedError
from ...log import logger
from .. import folders
from .locations import Locations

FORMAT = 1
_KEPT = 2
_NAME = re.compile(r"([0-9]{6,})-step-[0-9]+-[0-9a-f]{8}")


@dataclass(frozen=True)
class Stored:
    uri: str
    step: int
    files: folders.Listing


@contextmanager
def explained(doing: str) -> Iterator[None]:
    try:
        yield
    except DistributedError:
        raise
    except Exception as error:
        raise DistributedError(
            f"Could not {doing}: {type(error).__name__}: {error}. Earlier checkpoints are untouched. Check the space "
            "and the permissions there, or set checkpoint_dir to another place."
        ) from error


class Store:
    def __init__(self, locations: Locations, access: FileAccessProvider) -> None:
        self._locations, self._access = locations, access
        self._roots: list[str] | None = None
        self._has_pointer = False

    def newest(self) -> Stored | None:
        with explained(f"look for checkpoints in {self._locations.root}"):
            return next(filter(None, (self._read(uri) for _, uri in self._list())), None)

    def begin(self, step: int) -> str:
        """The URI of a new checkpoint, which sorts after every other one whatever its step."""
        with explained(f"begin a checkpoint in {self._locations.root}"):
            if self._locations.pointer and not self._has_pointer:
                self._write_json(self._locations.pointer, {"root": self._locations.root})
                self._has_pointer = True
            sequence = max((number for number, _ in self._list()), default=0) + 1
        return f"{self._locations.root}/{sequence:06d}-step-{step}-{secrets.token_hex(4)}"

    def upload(self, uri: str, folder: Path, names: list[str]) -> None:
        with explained(f"store the checkpoint at {uri}"):
            fs = self._fs(uri)
            folders.in_parallel(lambda name: fs.put_file(str(folder / name), f"{uri}/files/{name}"), names)

    def commit(self, checkpoint: Stored) -> None:
        """Make it count, and then remove all but the newest."""
        with explained(f"store the checkpoint at {checkpoint.uri}"):
            if absent := self._absent(checkpoint):
                raise DistributedError(
                    f"The hosts have no common store for checkpoints: other hosts wrote {name_some(absent)} to "
                    f"{self._locations.root}, but host 0 does not see that. Set checkpoint_dir to a URI or a shared "
                    "folder that all hosts reach."
                )
            self._write_json(f"{checkpoint.uri}/manifest.json", {"step": checkpoint.step, "files": checkpoint.files})
        try:
            self._prune()
        except Exception as error:
            logger.warning("Old checkpoints in %s could not be removed: %s", self._locations.root, error)

    def download(self, checkpoint: Stored, folder: Path) -> None:
        fs = self._fs(checkpoint.uri)

        def fetch(name: str) -> None:
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
            fs.get_file(f"{checkpoint.uri}/files/{name}", str(folder / name))
            if folders.describe(folder / name) != checkpoint.files[name]:
                raise DistributedError(
                    f"{name} in the checkpoint at {checkpoint.uri} has changed since it was saved. Remove that "
                    "folder to resume from the checkpoint before it."
                )

        with explained(f"download the checkpoint at {checkpoint.uri}"):
            folder.mkdir()
            folders.in_parallel(fetch, checkpoint.files)

    def _prune(self) -> None:
        kept = 0
        for _, uri in self._list():
            if kept < _KEPT and self._read(uri):
                kept += 1
                continue
            # The manifest first, so that a removal that is cut short leaves nothing that looks complete.
            with suppress(FileNotFoundError):
                self._fs(uri).rm_file(f"{uri}/manifest.json")
            with suppress(FileNotFoundError):
                self._fs(uri).rm(uri, recursive=True)

    def _list(self) -> list[tuple[int, str]]:
        """Every checkpoint, complete or not, newest first."""
        if self._roots is None:
            pointers = filter(None, map(self._read_json, self._locations.earlier_pointers))
            roots = [self._locations.root, self._locations.previous, *(pointer["root"] for pointer in pointers)]
            self._roots = list(dict.fromkeys(filter(None, roots)))
        found = []
        for root in self._roots:
            with suppress(FileNotFoundError):
                names = [path.rstrip("/").rpartition("/")[2] for path in self._fs(root).ls(root, detail=False)]
                found += [(int(match[1]), f"{root}/{match[0]}") for match in map(_NAME.fullmatch, names) if match]
        return sorted(found, reverse=True)

    def _read(self, uri: str) -> Stored | None:
        try:
            manifest = self._read_json(f"{uri}/manifest.json")
            if manifest is None:
                return None
            checkpoint = Stored(uri, int(manifest["step"]), manifest["files"])
            if any(PurePosixPath(name).is_absolute() or ".." in PurePosixPath(name).parts for name in checkpoint.files):
                raise ValueError("it names a file outside its folder")
            if absent := self._absent(checkpoint):
                raise ValueError(f"it lacks all or part of {name_some(absent)}")
        except (ValueError, KeyError, TypeError, AttributeError) as error:
            logger.warning("Passing over the damaged checkpoint at %s: %s.", uri, error)
            return None
        return checkpoint

    def _absent(self, checkpoint: Stored) -> list[str]:
        marker = f"/{checkpoint.uri.rpartition('/')[2]}/files/"
        found = self._fs(checkpoint.uri).find(f"{checkpoint.uri}/files", detail=True)
        sizes = {path.partition(marker)[2]: entry["size"] for path, entry in found.items()}
        return [name for name, file in checkpoint.files.items() if sizes.get(name) != file["size"]]

    def _read_json(self, uri: str) -> Mapping[str, Any] | None:
        try:
            document: Mapping[str, Any] = json.loads(self._fs(uri).cat_file(uri))
        except FileNotFoundError:
            return None
        if document["format"] != FORMAT:
            raise DistributedError(
                f"{uri} has format {document['format']!r}, and this release reads format {FORMAT}. Upgrade "
                "flytekitplugins-distributed."
            )
        return document

    def _write_json(self, uri: str, fields: Mapping[str, Any]) -> None:
        fs, data = self._fs(uri), json.dumps({"format": FORMAT, **fields}, indent=1).encode()
        if self._access.is_remote(uri):
            fs.pipe_file(uri, data)  # An object appears whole or not at all.
        else:
            fs.pipe_file(f"{uri}.partial", data)
            fs.mv(f"{uri}.partial", uri)

    def _fs(self, uri: str) -> Any:
        fs = self._access.get_filesystem_for_path(uri)
        fs.invalidate_cache()  # Other hosts write too.
        return fs
