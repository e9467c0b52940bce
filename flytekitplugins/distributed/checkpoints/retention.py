"""Which checkpoint is the best, and which may be removed. Nothing here has an effect. Entries come newest first."""

import math
from collections.abc import Sequence

from ..config import Keep
from ..diagnosis.faults import name_some
from .catalog import Entry, State
from .layout import Folder


def best(entries: Sequence[Entry], keep: Keep) -> Entry | None:
    """An empty checkpoint has no weights that its metric could describe, so it never wins."""
    name, sign = keep.best or "", -1 if keep.mode == "max" else 1
    rated = (each for each in reversed(entries) if not math.isnan(each.labels.metrics.get(name, math.nan)))
    whole = [each for each in rated if each.state is State.WHOLE]
    return min(whole, key=lambda each: sign * each.labels.metrics[name], default=None) if keep.best else None


def expendable(entries: Sequence[Entry], keep: Keep) -> list[Folder]:
    """The folders that newer, good checkpoints make needless, and that ``keep`` has no other reason to keep."""
    kept = _contested(entries, keep) | {each.folder for each in entries if _is_permanent(each, keep)}
    return [each.folder for each in entries if each.folder not in kept]


def settled(entries: Sequence[Entry], keep: Keep) -> list[Folder]:
    """The folders that are never removed and no longer bear on any other, so that they need not be read again."""
    contested = _contested(entries, keep)
    return [each.folder for each in entries if _is_permanent(each, keep) and each.folder not in contested]


def doubt_about_best(entries: Sequence[Entry], keep: Keep) -> str | None:
    """A warning, if the name of the metric seems to be misspelt."""
    names = {name for each in entries for name in each.labels.metrics}
    if not (keep.best and names) or keep.best in names:
        return None
    return (
        f"Keep(best={keep.best!r}) has no checkpoint to keep, since none has that metric, and older ones are being "
        f"removed. Their metrics are {name_some(sorted(names))}."
    )


def _is_permanent(entry: Entry, keep: Keep) -> bool:
    return entry.state is State.DAMAGED or bool(entry.counts and keep.every and entry.folder.step % keep.every == 0)


def _contested(entries: Sequence[Entry], keep: Keep) -> set[Folder]:
    """The folders that are kept until a later checkpoint takes their place."""
    last, whole, counting = [], 0, 0
    for entry in entries:
        # An empty checkpoint can replace only another empty one.
        if (counting if entry.state is State.EMPTY else whole) < keep.last and entry.state is not State.DAMAGED:
            last.append(entry)
        whole += entry.state is State.WHOLE
        counting += entry.counts
    by_tag = {each.labels.tag: each for each in reversed(entries) if each.counts}
    referred_to = [by_tag[tag] for each in last for tag in each.labels.refers_to if tag in by_tag]
    return {each.folder for each in (*last, *referred_to, best(entries, keep)) if each}
