"""JSON documents that one release stores and another may read. Each names the version of its format."""

import json
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from ..errors import DistributedError


class InvalidDocument(DistributedError, ValueError):
    """The document is damaged, or was not written by this plugin."""


@dataclass(frozen=True)
class JsonFormat:
    """One kind of document. This release writes ``version``, and reads every version up to it."""

    version: int = 1
    #: The field that holds the version.
    key: str = "format"
    #: What to do about a document of a later version.
    advice: str = "Upgrade flytekitplugins-distributed."

    def stamp(self, **fields: object) -> dict[str, Any]:
        return {self.key: self.version, **fields}

    def check(self, name: str, document: object, /, **kinds: Any) -> Mapping[str, Any]:
        """Returns the document if this release reads its version, and each field in ``kinds`` is of that type.

        Args:
            name: The subject of an error's sentence, such as the document's URI.

        Raises:
            InvalidDocument: If the version or one of the fields is missing, or a field is of another type.
            DistributedError: If the version is unknown.
        """
        if not isinstance(document, Mapping) or self.key not in document:
            raise InvalidDocument(f"{name} names no format")
        if document[self.key] not in range(1, self.version + 1):
            raise DistributedError(
                f"{name} has format {document[self.key]!r}, and this release reads format {self.version}. {self.advice}"
            )
        if wrong := [field for field, kind in kinds.items() if not isinstance(document.get(field, ...), kind)]:
            raise InvalidDocument(f"{name} has no valid {wrong[0]!r}")
        return document

    def encode(self, **fields: object) -> bytes:
        return json.dumps(self.stamp(**fields), indent=1).encode()

    def decode(self, name: str, data: bytes | str, /, **kinds: Any) -> Mapping[str, Any]:
        """Like :meth:`check`, for a document's text. It raises ``ValueError`` if that is not JSON."""
        return self.check(name, json.loads(data), **kinds)
