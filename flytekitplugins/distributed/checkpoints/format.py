"""The folder names and JSON documents of stored checkpoints. docs/internals/formats.md describes them."""

import math
import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import asdict, dataclass, field
from pathlib import PurePosixPath
from typing import Any
from urllib.parse import quote, unquote

import msgspec

from ..config import Keep
from ..storage.listings import Listing
from ..storage.versioned_json import JsonFormat

#: The JSON format of manifests, origins and the other small documents that are stored beside checkpoints.
FORMAT = JsonFormat()
#: In ``Origin.may_change``, this wildcard lets every input differ, including inputs that only the other run has.
ALL_INPUTS = "*"
#: A checkpoint folder's number is the generation of the job that saved it, followed by a six-digit save counter.
_SAVES_PER_GENERATION = 10**6
_Names = tuple[str | None, tuple[str, ...], tuple[str, ...]]
_FOLDER = re.compile(r"([0-9]{6,})-step-([0-9]+)(?:-([\w.~=-]+))?-([0-9a-f]{8})")
_LEASE = re.compile(r"([0-9]{6,})-writer-([0-9a-f]{8})\.json")


@dataclass(frozen=True)
class Origin:
    """Identifies the task call that saved a checkpoint, and its inputs. It is stored beside the checkpoint's files."""

    #: The id of the task call. All Flyte attempts of one call share it.
    run: str
    attempt: int = 0
    #: A hash of each task input, by name.
    inputs: Mapping[str, str] = field(default_factory=dict)
    #: For each input that is a local file, a hash of its content, which is compared in place of its path.
    contents: Mapping[str, str] = field(default_factory=dict)
    #: The inputs in which this run may differ from the run whose checkpoints it resumes from.
    may_change: Sequence[str] = ()
    #: The script's name, if the job runs a script. When two runs of the same script are compared, an option that only
    #: one of them passes counts as a differing input, since the other run uses the option's default.
    script: str | None = None

    def differences_from(self, other: "Origin | None") -> list[str]:
        """Returns the names of the inputs whose differences forbid this run to resume from ``other``'s checkpoints."""
        if other is None or other.run == self.run or ALL_INPUTS in self.may_change:
            return []

        def differs(name: str) -> bool:
            if name in self.contents and name in other.contents:
                return self.contents[name] != other.contents[name]
            return self.inputs.get(name) != other.inputs.get(name)

        is_one_script = self.script is not None and self.script == other.script
        names = self.inputs.keys() | other.inputs.keys() if is_one_script else self.inputs.keys() & other.inputs.keys()
        return sorted(filter(differs, names.difference(self.may_change)))

    def is_superseded_by(self, other: "Origin | None") -> bool:
        return other is not None and other.run == self.run and other.attempt > self.attempt


@dataclass(frozen=True)
class Labels:
    """The metrics and tags that a checkpoint is saved with.

    They are stored in its manifest, and retention uses them.
    """

    metrics: Mapping[str, float] = field(default_factory=dict)
    #: The name that a trainer's callback has given the checkpoint.
    tag: str | None = None
    #: The tags of other checkpoints that are kept as long as this checkpoint is, such as the trainer's best model.
    refers_to: Sequence[str] = ()
    #: The metrics whose last value, in ``report()`` or in an earlier checkpoint, was NaN.
    turned_nan: Sequence[str] = ()

    @property
    def nan_metrics(self) -> set[str]:
        return {*self.turned_nan, *(name for name, value in self.metrics.items() if math.isnan(value))}

    def to_json(self) -> dict[str, Any]:
        metrics = {name: value if math.isfinite(value) else str(value) for name, value in self.metrics.items()}
        return {**asdict(self), "metrics": metrics}

    @classmethod
    def from_json(cls, document: Mapping[str, Any]) -> "Labels":
        try:
            metrics = {name: float(value) for name, value in document.get("metrics", {}).items()}
            names = [document.get("tag"), document.get("refers_to", ()), document.get("turned_nan", ())]
            return cls(metrics, *msgspec.convert(names, _Names))
        except (AttributeError, OverflowError, TypeError, ValueError, msgspec.ValidationError) as error:
            raise ValueError(f"its metrics or tags are not valid ({error})") from None


@dataclass(frozen=True)
class Manifest:
    """A checkpoint's list of files and labels. It is written last, and writing it commits the checkpoint."""

    files: Listing
    labels: Labels = field(default_factory=Labels)
    #: The retention rule under which the checkpoint was saved. Manifests from before version 0.2 have none.
    keep: Keep | None = None
    #: The name of a file that a load has found to be corrupt, if any.
    damaged: str | None = None


@dataclass(frozen=True)
class Writer:
    """Identifies a job that saves checkpoints under ``root``. The identity lasts across restarts of the job's ranks."""

    root: str
    #: The job's position among all jobs that have used the root. Later jobs get higher numbers, so no clock is needed.
    generation: int
    token: str

    @property
    def lease(self) -> str:
        return f"{self.root}/{self.generation:06d}-writer-{self.token}.json"

    def folder(self, count: int, step: int, series: str | None = None) -> "Folder":
        number = self.generation * _SAVES_PER_GENERATION + count
        parts = [f"{number:012d}", "step", str(step), series and escape(series), self.token]
        return Folder.at(f"{self.root}/{'-'.join(filter(None, parts))}")


@dataclass(frozen=True, order=True)
class Folder:
    """A checkpoint's folder in the store, finished or not. Within one root, folders sort from oldest to newest."""

    number: int
    token: str
    step: int
    uri: str
    #: The ``name`` of the trainer's callback that saved the checkpoint. Each series is loaded and pruned on its own.
    series: str | None = field(default=None, compare=False)
    #: Whether this is a folder of a checkpoint's files alone, as ``export()`` makes it. Only its ``uri`` is known.
    is_export: bool = field(default=False, compare=False)

    @classmethod
    def holding(cls, files: str) -> "Folder":
        """Returns the checkpoint that a user means by a URI: that of its folder, of its files, or of an export."""
        uri = files.removesuffix("/files")
        return cls.at(uri) if _FOLDER.fullmatch(uri.rpartition("/")[2]) else cls(0, "", 0, files, is_export=True)

    @classmethod
    def at(cls, uri: str) -> "Folder":
        match = _FOLDER.fullmatch(uri.rpartition("/")[2])
        assert match
        return cls(int(match[1]), match[4], int(match[2]), uri, match[3] and unquote(match[3].replace("=", "%")))

    @property
    def writer(self) -> Writer:
        return Writer(self.uri.rpartition("/")[0], self.number // _SAVES_PER_GENERATION, self.token)

    @property
    def name(self) -> str:
        return self.uri.rpartition("/")[2]

    @property
    def files(self) -> str:
        return self.uri if self.is_export else f"{self.uri}/files"

    @property
    def manifest(self) -> str:
        return f"{self.uri}/manifest.json"

    @property
    def origin(self) -> str:
        return f"{self.uri}/origin.json"


def escape(series: str) -> str:
    """Returns a series' name as it stands in a folder's name. Some stores decode ``%``, so ``=`` takes its place."""
    return quote(series, safe="").replace("%", "=")


def next_generation(own: Origin, others: Mapping[Writer, Origin | None]) -> int:
    """Returns the generation number for a new job: above all other jobs' numbers, but below its own later attempts'.

    Attempt N skips N generations: above generation 4, attempt 2 takes 7. If attempt 1 arrives after that, it takes 6.
    So two attempts that start at the same moment, and do not see each other, are still ordered correctly.
    """
    below_successors = [
        writer.generation - (other.attempt - own.attempt)
        for writer, other in others.items()
        if other and own.is_superseded_by(other)
    ]
    return min(below_successors, default=max((writer.generation for writer in others), default=0) + 1 + own.attempt)


def folders_among(root: str, names: Iterable[str]) -> list[Folder]:
    """Returns the checkpoint folders among the names listed in ``root``, newest first."""
    return sorted((Folder.at(f"{root}/{name}") for name in names if _FOLDER.fullmatch(name)), reverse=True)


def writers_among(root: str, names: Iterable[str]) -> list[Writer]:
    """Returns the jobs whose lease files are among the names listed in ``root``."""
    return [Writer(root, int(match[1]), match[2]) for match in map(_LEASE.fullmatch, sorted(names)) if match]


def encode_manifest(step: int, manifest: Manifest) -> bytes:
    keep = manifest.keep and asdict(manifest.keep)
    return FORMAT.encode(
        step=step, **manifest.labels.to_json(), keep=keep, damaged=manifest.damaged, files=manifest.files
    )


def decode_manifest(uri: str, data: bytes) -> Manifest:
    document = FORMAT.decode(uri, data, step=int, files=dict)
    for name, file in document["files"].items():
        if PurePosixPath(name).is_absolute() or ".." in PurePosixPath(name).parts:
            raise ValueError("it names a file outside its folder")
        if not (isinstance(file, dict) and isinstance(file.get("size"), int) and isinstance(file.get("sha256"), str)):
            raise ValueError(f"its manifest has no size or checksum for {name}")
    try:
        rest = msgspec.convert([document.get("keep"), document.get("damaged")], tuple[Keep | None, str | None])
    except msgspec.ValidationError as error:
        raise ValueError(f"its rule for keeping it is not valid ({error})") from None
    return Manifest(document["files"], Labels.from_json(document), *rest)


def decode_origin(uri: str, data: bytes) -> Origin:
    document = FORMAT.decode(uri, data, run=str, attempt=int, inputs=dict)
    contents = document["contents"] if isinstance(document.get("contents"), dict) else {}
    return Origin(document["run"], document["attempt"], document["inputs"], contents, script=document.get("script"))
