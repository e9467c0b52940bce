"""Reads and writes JSON documents that carry a format version, since another release may read them later."""

import json
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from ..errors import DistributedError


@dataclass(frozen=True)
class JsonFormat:
    """Encodes and validates one kind of JSON document. It writes ``version``, and reads every version up to that."""

    version: int = 1
    #: The name of the JSON field that holds the format version.
    key: str = "format"
    #: The advice in the error for a document whose version is too new to read.
    advice: str = "Upgrade flytekitplugins-distributed."

    def stamp(self, **fields: object) -> dict[str, Any]:
        return {self.key: self.version, **fields}

    def check(self, name: str, document: object, /, **kinds: Any) -> Mapping[str, Any]:
        """Validates a parsed document's format version and field types, and returns the document.

        Args:
            name: What error messages call the document, such as its URI.
            **kinds: The required fields, each with its type.

        Raises:
            ValueError: If the version or a required field is missing, or a field has the wrong type.
            DistributedError: If the version is unknown.
        """
        if not isinstance(document, Mapping) or self.key not in document:
            raise ValueError(f"{name} names no format")
        if document[self.key] not in range(1, self.version + 1):
            raise DistributedError(
                f"{name} has format {document[self.key]!r}, and this release reads format {self.version}. {self.advice}"
            )
        if wrong := [field for field, kind in kinds.items() if not isinstance(document.get(field, ...), kind)]:
            raise ValueError(f"{name} has no valid {wrong[0]!r}")
        return document

    def encode(self, **fields: object) -> bytes:
        return json.dumps(self.stamp(**fields), indent=1).encode()

    def decode(self, name: str, data: bytes | str, /, **kinds: Any) -> Mapping[str, Any]:
        """Parses JSON text and validates it with :meth:`check`. Raises ``ValueError`` if the text is not JSON."""
        return self.check(name, json.loads(data), **kinds)
