"""Which checkpoints may be removed. Nothing here has an effect."""

from collections.abc import Iterable, Iterator

from .catalog import State
from .layout import Folder

KEPT = 2


def expendable(newest_first: Iterable[tuple[Folder, State]]) -> Iterator[Folder]:
    """Yields the folders that enough newer, good checkpoints make needless. A damaged one is never among them."""
    whole = counting = 0
    for folder, state in newest_first:
        # An empty checkpoint can replace only another empty one.
        newer = counting if state is State.EMPTY else whole
        if newer >= KEPT and state is not State.DAMAGED:
            yield folder
        whole += state is State.WHOLE
        counting += state in (State.WHOLE, State.EMPTY)
