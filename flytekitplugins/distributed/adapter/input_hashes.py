"""Hashes of a call's inputs, by which a later run tells whether a checkpoint is of the same experiment."""

import hashlib
import os
from collections.abc import Iterator
from itertools import islice
from typing import Any

#: A data set may be a local folder, and the task should not wait long for it to be read.
_MOST_FILES, _MOST_BYTES = 10_000, 2**30


def short_hash(data: bytes) -> str:
    return hashlib.sha256(data).hexdigest()[:16]


def hash_by_content(literal: Any) -> str | None:
    """Hashes a ``Literal`` message with its local files' content in place of their paths, if it has any.

    A path says little: the file may have been edited, and a data frame gets a new one in every run.
    """
    copy, has_files = type(literal).FromString(literal.SerializeToString()), False
    for message in _messages(copy):
        if isinstance(uri := getattr(message, "uri", None), str) and os.path.exists(
            path := uri.removeprefix("file://")
        ):
            message.uri, has_files = _hash_files(path), True
    return short_hash(copy.SerializeToString(deterministic=True)) if has_files and not literal.hash else None


def _messages(message: Any) -> Iterator[Any]:
    yield message
    for field, value in message.ListFields():
        if field.message_type:
            several = value.values() if hasattr(value, "items") and not hasattr(value, "ListFields") else value
            for each in [value] if hasattr(value, "ListFields") else several:
                yield from _messages(each) if hasattr(each, "ListFields") else ()


def _hash_files(path: str) -> str:
    digest, left = hashlib.sha256(), _MOST_BYTES
    for file in islice(_files_at(path), _MOST_FILES):
        digest.update(repr((os.path.relpath(file, path), os.path.getsize(file))).encode(errors="replace"))
        with open(file, "rb") as content:
            while block := content.read(min(left, 2**20)):
                digest.update(block)
                left -= len(block)
    return digest.hexdigest()


def _files_at(path: str) -> Iterator[str]:
    if os.path.isfile(path) and os.access(path, os.R_OK):
        yield path
    for parent, folders, names in os.walk(path):
        folders.sort()
        for name in sorted(names):
            yield from _files_at(os.path.join(parent, name))
