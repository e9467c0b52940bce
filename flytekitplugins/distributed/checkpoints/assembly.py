"""Whether the files that the hosts have written make one checkpoint, and which host uploads each."""

from collections.abc import Collection, Sequence
from pathlib import PurePosixPath

from ..diagnosis.faults import name_some
from ..errors import DistributedError
from .folders import Listing, unite
from .transfers import UNAWAITED_ADVICE


def assemble(hosts: Sequence[str], listings: Sequence[Listing]) -> tuple[Listing, list[list[str]]]:
    """Returns the checkpoint's files, and for each host the names that it uploads."""
    owners, conflicts = unite(dict(enumerate(listings)))
    if conflicts:
        name, index = conflicts[0]
        other = hosts[owners[name]] if name in owners else "another host"
        raise DistributedError(
            f"The ranks of {other} and {hosts[index]} wrote different bytes under one name in a checkpoint: "
            f"{name_some(sorted({name for name, _ in conflicts}))}. Put the rank in the file's name, or write it on "
            "rank 0 alone."
        )
    if shards := _shards_without_metadata(owners):
        raise DistributedError(
            f"torch.distributed.checkpoint had not finished when the block ended, so the checkpoint does not count: "
            f"there is no .metadata file beside {name_some(shards)}. {UNAWAITED_ADVICE}"
        )
    shares = [[name for name in listing if owners[name] == index] for index, listing in enumerate(listings)]
    return {name: listings[index][name] for name, index in owners.items()}, shares


def _shards_without_metadata(names: Collection[str]) -> list[str]:
    """torch writes its metadata last, and can wait for its peers before that with no file changing."""
    finished = {PurePosixPath(name).parent for name in names if name.endswith(".metadata")}
    return [name for name in names if name.endswith(".distcp") and PurePosixPath(name).parent not in finished]
