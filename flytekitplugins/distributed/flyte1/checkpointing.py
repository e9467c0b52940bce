"""What the checkpoint store needs to know from Flyte: where the checkpoints go, and which call is saving them."""

import hashlib
import os
import secrets
from collections.abc import Mapping
from functools import partial

from flytekit import FlyteContext
from flytekit.models.interface import Variable
from flytekit.models.literals import Literal, LiteralMap
from flytekit.models.types import SimpleType

from ..checkpoints.failures import explained
from ..checkpoints.layout import Origin
from ..checkpoints.locations import Locations, as_root
from ..config import Distributed
from ..config.input_fields import fields_in, fill
from ..errors import DistributedError
from ..log import logger
from . import internals
from .prefix import Prefix
from .state import params_of, storage_of

_POINTER = "checkpoints.json"
_SUBFOLDER = "distributed"
_IN_A_PATH = (SimpleType.INTEGER, SimpleType.FLOAT, SimpleType.STRING, SimpleType.BOOLEAN)


def check_input_fields(task: str, config: Distributed, inputs: Mapping[str, Variable]) -> None:
    """Refuses a ``checkpoint_dir`` that names an input which the task lacks, or which has no short text."""
    usable = [name for name, each in inputs.items() if each.type.simple in _IN_A_PATH or each.type.enum_type]
    for name in fields_in(str(config.checkpoint_dir)):
        if name is not None and name not in usable:
            fault = "is no number, string, bool or enum" if name in inputs else f"is no input of {task}"
            choices = ", ".join([*(f"{{inputs.{each}}}" for each in usable), "{inputs} for a hash of all inputs"])
            raise ValueError(f"checkpoint_dir={config.checkpoint_dir!r} names {name!r}, which {fault}. Use {choices}.")


def locations_of(config: Distributed, ctx: FlyteContext, inputs: LiteralMap, *, registered: bool) -> Locations:
    paths = internals.checkpoint_paths(params_of(ctx))
    if config.checkpoint_dir is not None or not (registered and paths):
        given = config.checkpoint_dir and fill(os.fspath(config.checkpoint_dir), partial(_text_of, inputs))
        return Locations(as_root(given or new_output_folder(ctx)))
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


def new_output_folder(ctx: FlyteContext) -> str:
    return as_root(ctx.file_access.get_random_remote_directory())


def origin_of(ctx: FlyteContext, inputs: LiteralMap, *, registered: bool) -> Origin:
    hashes = {name: _hash_literal(literal) for name, literal in inputs.literals.items()}
    if not registered:
        return Origin(secrets.token_hex(8), 0, hashes)
    prefix = Prefix.of(ctx)
    return Origin(_hash((prefix.node or prefix.uri).encode()), prefix.attempt, hashes)


def prepare_for_recovery(config: Distributed, ctx: FlyteContext, inputs: LiteralMap) -> None:
    """Called as a registered attempt starts, since Recover must find the earlier checkpoints however it ends."""
    locations = locations_of(config, ctx, inputs, registered=True)
    try:
        with explained(f"record the earlier attempts in {locations.root}"):
            locations.write_history(storage_of(ctx))
    except DistributedError as error:
        if error.retryable:
            raise
        logger.warning("%s", error)  # The task may not use checkpoints at all.


def _text_of(inputs: LiteralMap, name: str | None) -> str:
    if name is None:
        return _hash(repr(sorted((each, _hash_literal(literal)) for each, literal in inputs.literals.items())).encode())
    return str(inputs.literals[name].scalar.primitive.value)


def _hash_literal(literal: Literal) -> str:
    return _hash(
        literal.hash.encode() if literal.hash else literal.to_flyte_idl().SerializeToString(deterministic=True)
    )


def _hash(data: bytes) -> str:
    return hashlib.sha256(data).hexdigest()[:16]
