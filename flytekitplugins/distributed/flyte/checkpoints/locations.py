"""Where this attempt's checkpoints go, and where those of earlier Flyte attempts are."""

import os
from dataclasses import dataclass

from flytekit import FlyteContext

from ...config import Distributed
from .. import internals
from ..state import params_of

POINTER = "checkpoints.json"
_SUBFOLDER = "distributed"


@dataclass(frozen=True)
class Locations:
    root: str
    #: The previous attempt's root, which is all that Flyte tells.
    previous: str | None = None
    #: Flyte shards each attempt's raw prefix by a hash, so older roots cannot be derived from this one. Output
    #: prefixes are numbered, so each attempt leaves the name of its root there.
    pointer: str | None = None
    earlier_pointers: tuple[str, ...] = ()

    @classmethod
    def of(cls, config: Distributed, ctx: FlyteContext, *, registered: bool) -> "Locations":
        if config.checkpoint_dir is not None:
            given = os.fspath(config.checkpoint_dir)
            return cls(given.rstrip("/") if "://" in given else os.path.abspath(os.path.expanduser(given)))
        paths = internals.checkpoint_paths(params_of(ctx))
        if not (registered and paths):
            return cls(ctx.file_access.get_random_remote_directory().rstrip("/"))
        root, previous = (path and f"{path.rstrip('/')}/{_SUBFOLDER}" for path in paths)
        assert root
        prefix = internals.output_prefix(params_of(ctx))
        node, _, attempt = prefix.rpartition("/")
        count = int(attempt) if attempt.isdecimal() and attempt == os.environ.get("FLYTE_ATTEMPT_NUMBER") else 0
        return cls(root, previous, f"{prefix}/{POINTER}", tuple(f"{node}/{n}/{POINTER}" for n in range(count)))
