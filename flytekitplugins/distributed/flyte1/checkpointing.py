"""What the checkpoint store needs to know from Flyte: where the checkpoints go, and which call is saving them."""

import hashlib
import os
import secrets

from flytekit import FlyteContext
from flytekit.models.literals import Literal, LiteralMap

from ..checkpoints.failures import explained
from ..checkpoints.layout import Origin
from ..checkpoints.locations import Locations
from ..config import Distributed
from ..errors import DistributedError
from ..log import logger
from . import internals
from .prefix import Prefix
from .state import params_of, storage_of

_POINTER = "checkpoints.json"
_SUBFOLDER = "distributed"


def locations_of(config: Distributed, ctx: FlyteContext, *, registered: bool) -> Locations:
    paths = internals.checkpoint_paths(params_of(ctx))
    if config.checkpoint_dir is not None or not (registered and paths):
        given = os.fspath(config.checkpoint_dir or ctx.file_access.get_random_remote_directory())
        return Locations(given.rstrip("/") if "://" in given else os.path.abspath(os.path.expanduser(given)))
    root, previous = (path and f"{path.rstrip('/')}/{_SUBFOLDER}" for path in paths)
    assert root
    # Raw prefixes are sharded by a hash, but output prefixes are numbered, so that is where the pointers go.
    prefix = Prefix.of(ctx)
    return Locations(
        root,
        previous=previous if prefix.attempt else None,
        recovered=None if prefix.attempt else previous,
        pointer=f"{prefix.uri}/{_POINTER}",
        earlier_pointers=tuple(f"{each.uri}/{_POINTER}" for each in prefix.earlier()),
        next_pointer=prefix.node and f"{prefix.node}/{prefix.attempt + 1}/{_POINTER}",
    )


def origin_of(ctx: FlyteContext, inputs: LiteralMap, *, registered: bool) -> Origin:
    hashes = {name: _hash_literal(literal) for name, literal in inputs.literals.items()}
    if not registered:
        return Origin(secrets.token_hex(8), 0, hashes)
    prefix = Prefix.of(ctx)
    return Origin(_hash((prefix.node or prefix.uri).encode()), prefix.attempt, hashes)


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


def _hash_literal(literal: Literal) -> str:
    return _hash(
        literal.hash.encode() if literal.hash else literal.to_flyte_idl().SerializeToString(deterministic=True)
    )


def _hash(data: bytes) -> str:
    return hashlib.sha256(data).hexdigest()[:16]
