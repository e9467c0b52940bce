"""What an adapter tells the shared code about one call of a task."""

from concurrent.futures import Future
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from ..checkpoints.storage import Storage
from ..config import Distributed
from .prefix import Prefix


@dataclass(frozen=True, kw_only=True)
class CallFacts:
    """What an SDK knows of one call."""

    name: str
    #: The name of the function's module.
    module: str
    config: Distributed
    storage: Storage
    #: ``None`` in a local run.
    prefix: Prefix | None
    #: Where the task's files go, and a local folder that is this call's alone.
    raw_prefix: str
    folder: Path
    has_page: bool
    asks_for_gpus: bool
    #: Each input's ``Literal`` message, and a hash of it in which a file counts by its URI.
    inputs: dict[str, Any]
    input_hashes: dict[str, str]
    #: For a local run that its SDK may retry, a text that is the same in each try.
    local_identity: str | None = None
    #: Is set if the caller no longer wants the result.
    cancellation: "Future[None] | None" = None
