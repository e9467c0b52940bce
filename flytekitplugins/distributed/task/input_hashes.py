"""Hashes a task's inputs, so that a later run can tell whether a checkpoint belongs to the same experiment."""

import hashlib
import os
import sys
import zipfile
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any

import msgspec
from google.protobuf.json_format import MessageToDict

#: How many files and bytes of an input are hashed in full. A local data set may be huge, and must not delay the task.
_MOST_FILES, _MOST_BYTES = 10_000, 2**30
#: Once an input is too large to hash in full, every ``_SAMPLED``-th file is opened and ``_LEAST_BYTES`` of it are read.
_SAMPLED, _LEAST_BYTES = 100, 2**16
#: Inside a dataclass or a dict, Flyte serialises a file, a directory or a data frame as a dict with some of these keys.
_KEYS_OF_A_FILE = {"path", "uri", "name", "format", "file_format", "metadata", "hash", "hash_method"}


def short_hash(data: bytes) -> str:
    return hashlib.sha256(data).hexdigest()[:16]


def hash_by_content(literal: Any, *, raw_prefix: str, dated: bool) -> str | None:
    """Hashes a Flyte ``Literal`` by the content of its local files instead of their paths, with dict keys sorted.

    A path is a poor identity: the file may have been edited, and a data frame gets a new path in every run. Returns
    ``None`` if the literal has its own hash, or holds no local file, dict or dataclass.

    Files under ``raw_prefix``, which the SDK has written for this run, are read in full. Large data elsewhere is
    sampled, and with ``dated`` the hash also covers the modification time of each file that is not read in full.
    """
    by_content = partial(_by_content, raw_prefix=raw_prefix, dated=dated)
    copy, nested = type(literal).FromString(literal.SerializeToString()), []
    for message in _messages(copy):
        if message.DESCRIPTOR.name == "Scalar" and message.HasField("generic"):
            nested.append(_canonical(MessageToDict(message.generic), by_content))
            message.generic.Clear()
        elif message.DESCRIPTOR.name == "Binary" and message.tag == "msgpack":
            with suppress(msgspec.DecodeError):
                nested.append(_canonical(msgspec.msgpack.decode(message.value), by_content))
                message.value = b""
        elif isinstance(uri := getattr(message, "uri", None), str):
            message.uri = by_content(uri)
    data = copy.SerializeToString(deterministic=True) + (ascii(nested).encode() if nested else b"")
    return None if literal.hash or copy == literal else short_hash(data)


def _canonical(value: Any, by_content: Callable[[str], str]) -> Any:
    if not isinstance(value, dict):
        return [_canonical(each, by_content) for each in value] if isinstance(value, list) else value
    places = {"path", "uri"} if value.keys() <= _KEYS_OF_A_FILE else set()
    parts = {key: by_content(each) if key in places and isinstance(each, str) else each for key, each in value.items()}
    return {key: _canonical(parts[key], by_content) for key in sorted(parts, key=ascii)}


def _messages(value: Any) -> Iterator[Any]:
    """Yields all protobuf messages in the value, in an order that does not depend on how it was built."""
    parts: Iterable[Any] = ()
    if hasattr(value, "ListFields"):
        yield value
        parts = [each for field, each in value.ListFields() if field.message_type]
    elif isinstance(value, Mapping):
        parts = [value[key] for key in sorted(value)]
    elif not isinstance(value, str):
        # The value is not a message, a map or a string, so it is a repeated protobuf field.
        parts = value
    for part in parts:
        yield from _messages(part)


def _by_content(uri: str, *, raw_prefix: str, dated: bool) -> str:
    if not os.path.exists(path := uri.removeprefix("file://")):
        return uri
    is_copy = Path(path).is_relative_to(raw_prefix.removeprefix("file://"))
    most_files, left = (sys.maxsize, sys.maxsize) if is_copy else (_MOST_FILES, _MOST_BYTES)
    digest = hashlib.sha256()
    for number, file in enumerate(_files_in(path, set()) if os.path.isdir(path) else [path]):
        digest.update(ascii(file.removeprefix(path).lstrip("/")).encode())
        if number >= most_files and number % _SAMPLED:
            digest.update(_date(file) if dated else b"")
            continue
        if not (os.path.isfile(file) and os.access(file, os.R_OK)):
            continue
        if file.endswith(".pt") and zipfile.is_zipfile(file):
            digest.update(ascii(_torchs_records(file)).encode())
            continue
        digest.update(str(os.path.getsize(file)).encode())
        left = max(left, _LEAST_BYTES)
        with open(file, "rb") as content:
            while block := content.read(min(left, 2**20)):
                digest.update(block)
                left -= len(block)
            if dated and content.read(1):
                digest.update(_date(file))
    return digest.hexdigest()


def _date(file: str) -> bytes:
    return str(os.path.getmtime(file)).encode() if os.path.isfile(file) else b""


def _torchs_records(file: str) -> list[tuple[str, int, int]]:
    """Returns the name, size and CRC of each record in a torch archive, without the parts that change on every save.

    Flyte saves a tensor input under a random name, which torch writes into the archive along with a random id.
    """
    with zipfile.ZipFile(file) as archive:
        records = [(each.filename.partition("/")[2], each.file_size, each.CRC) for each in archive.infolist()]
    return [each for each in records if each[0] != ".data/serialization_id"]


def _files_in(folder: str, seen: set[str]) -> Iterator[str]:
    """Yields the paths of all files under the folder in sorted order. Follows symlinks, but enters no folder twice."""
    if os.access(folder, os.R_OK | os.X_OK) and (real := os.path.realpath(folder)) not in seen:
        seen.add(real)
        for entry in sorted(os.scandir(folder), key=lambda each: each.name):
            yield from _files_in(entry.path, seen) if entry.is_dir() else [entry.path]
