"""What the checkpoint store needs to know from Flyte: where the checkpoints go, and which call is saving them."""

import hashlib
import os
import secrets

from flytekit import FlyteContext
from flytekit.models.literals import Literal, LiteralMap

from ..checkpoints.failures import explained
from ..checkpoints.layout import Origin
from ..checkpoints.locations import Locations
from ..checkpoints.storage import Storage
from ..config import Distributed
from ..errors import DistributedError
from ..log import logger
from . import internals
from .state import params_of

_POINTER = "checkpoints.json"
_SUBFOLDER = "distributed"


def storage_of(ctx: FlyteContext) -> Storage:
    return Storage(ctx.file_access.get_filesystem_for_path)


def locations_of(config: Distributed, ctx: FlyteContext, *, registered: bool) -> Locations:
    paths = internals.checkpoint_paths(params_of(ctx))
    if config.checkpoint_dir is not None or not (registered and paths):
        given = os.fspath(config.checkpoint_dir or ctx.file_access.get_random_remote_directory())
        return Locations(given.rstrip("/") if "://" in given else os.path.abspath(os.path.expanduser(given)))
    root, previous = (path and f"{path.rstrip('/')}/{_SUBFOLDER}" for path in paths)
    assert root
    prefix, attempt = internals.output_prefix(params_of(ctx)), _attempt()
    # Raw prefixes are sharded by a hash, but output prefixes are numbered, so that is where the pointers go.
    node = _node_prefix(prefix)
    return Locations(
        root,
        previous=previous if attempt else None,
        recovered=None if attempt else previous,
        pointer=f"{prefix}/{_POINTER}",
        earlier_pointers=tuple(f"{node}/{n}/{_POINTER}" for n in reversed(range(attempt))) if node else (),
        next_pointer=node and f"{node}/{attempt + 1}/{_POINTER}",
    )


def origin_of(ctx: FlyteContext, inputs: LiteralMap, *, registered: bool) -> Origin:
    hashes = {name: _hash_literal(literal) for name, literal in inputs.literals.items()}
    if not registered:
        return Origin(secrets.token_hex(8), 0, hashes)
    prefix = internals.output_prefix(params_of(ctx))
    return Origin(_hash((_node_prefix(prefix) or prefix).encode()), _attempt(), hashes)


def prepare_for_recovery(config: Distributed, ctx: FlyteContext) -> None:
    """Called as a registered attempt starts, since Recover must find the earlier checkpoints however it ends."""
    locations = locations_of(config, ctx, registered=True)
    try:
        with explained(f"record the earlier attempts in {locations.root}"):
            locations.write_history(storage_of(ctx))
    except DistributedError as error:
        if error.retryable:
            raise
        logger.warning("%s", error)  # The task may not use checkpoints at all.


def _attempt() -> int:
    number = os.environ.get("FLYTE_ATTEMPT_NUMBER", "")
    return int(number) if number.isdecimal() else 0


def _node_prefix(output_prefix: str) -> str | None:
    """The output prefix without the attempt's number, if it ends in that."""
    node, _, number = output_prefix.rpartition("/")
    return node if number == os.environ.get("FLYTE_ATTEMPT_NUMBER") else None


def _hash_literal(literal: Literal) -> str:
    return _hash(
        literal.hash.encode() if literal.hash else literal.to_flyte_idl().SerializeToString(deterministic=True)
    )


def _hash(data: bytes) -> str:
    return hashlib.sha256(data).hexdigest()[:16]
