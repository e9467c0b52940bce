"""Pure functions that choose the best checkpoint and the checkpoints to delete. All take entries newest first."""

import math
from collections.abc import Sequence
from dataclasses import replace

from ..config import Keep
from ..diagnosis.faults import name_some
from .catalog import Entry, State
from .format import Folder

#: Of the last checkpoints that a rule keeps, only this many are read again before an older one is deleted.
_MOST_VERIFIED = 8


def best(entries: Sequence[Entry], keep: Keep) -> Entry | None:
    """Returns the checkpoint with the best value of ``keep``'s metric. A checkpoint with no files never wins."""
    name, sign = keep.best or "", -1 if keep.mode == "max" else 1
    rated = (each for each in reversed(entries) if not math.isnan(each.labels.metrics.get(name, math.nan)))
    whole = [each for each in rated if each.state is State.WHOLE]
    return min(whole, key=lambda each: sign * each.labels.metrics[name], default=None) if keep.best else None


def last_before_nan(entries: Sequence[Entry]) -> dict[str, Entry]:
    """Returns, for each metric that is NaN in the newest checkpoint, the newest checkpoint in which it was not NaN."""
    whole = [each for each in entries if each.state is State.WHOLE]
    names = sorted(whole[0].labels.nan_metrics) if whole else []
    found = {name: next((each for each in whole if name not in each.labels.nan_metrics), None) for name in names}
    return {name: entry for name, entry in found.items() if entry}


def expendable(entries: Sequence[Entry], keep: Keep) -> list[Folder]:
    """Returns the checkpoints to delete: those kept neither by ``keep`` nor by the rule that each was saved under."""
    kept = _contested(entries, keep) | {each.folder for each in entries if _is_permanent(each, keep)}
    return [each.folder for each in entries if each.folder not in kept]


def decisive(entries: Sequence[Entry], keep: Keep) -> set[Folder]:
    """Returns the checkpoints that must be read afresh before any is deleted: those, and the ones that replace them."""
    return {*expendable(entries, keep), *_contested(entries, keep, _MOST_VERIFIED)}


def doubt_about_best(entries: Sequence[Entry], keep: Keep) -> str | None:
    """Returns a warning that ``keep.best`` seems misspelt, if the checkpoints have metrics but none has that name."""
    names = _metric_names(entries)
    if not (keep.best and names) or keep.best in names:
        return None
    return f"No checkpoint has the metric of Keep(best={keep.best!r}). Theirs are {name_some(sorted(names))}."


def _is_permanent(entry: Entry, keep: Keep) -> bool:
    """Returns whether a checkpoint is never deleted: it is damaged, matches ``every``, or has no retention rule.

    A checkpoint with no recorded rule is kept because it may be the best of its run.
    """
    if not entry.counts:
        return entry.state is State.DAMAGED
    return entry.keep is None or any(rule.every and entry.folder.step % rule.every == 0 for rule in (keep, entry.keep))


def _contested(entries: Sequence[Entry], keep: Keep, most_last: int | None = None) -> set[Folder]:
    """Returns the checkpoints that are kept until newer ones replace them, such as the last few and the best."""
    last, kept = [*_last(entries, keep)[:most_last], *last_before_nan(entries).values()], _best_of(entries, keep)
    for rule in {each.keep for each in entries if each.keep}:
        last += [each for each in _last(entries, rule)[:most_last] if each.keep == rule]
        # Checkpoints may have been saved under different Keep rules. Each rule's best checkpoint is chosen only among
        # those that were saved with the same metric and mode.
        rivals = [each for each in entries if each.keep and (each.keep.best, each.keep.mode) == (rule.best, rule.mode)]
        kept += _best_of(rivals, rule)
    by_tag = {each.labels.tag: each for each in reversed(entries) if each.counts}
    referred_to = [by_tag[tag] for each in last for tag in each.labels.refers_to if tag in by_tag]
    return {each.folder for each in (*last, *kept, *referred_to)}


def _last(entries: Sequence[Entry], keep: Keep) -> list[Entry]:
    last, whole, counting = [], 0, 0
    for entry in entries:
        # A checkpoint with no files never displaces a checkpoint that has files.
        if (counting if entry.state is State.EMPTY else whole) < keep.last and entry.state is not State.DAMAGED:
            last.append(entry)
        whole += entry.state is State.WHOLE
        counting += entry.counts
    return last


def _best_of(entries: Sequence[Entry], keep: Keep) -> list[Entry]:
    """Returns a list that holds the best checkpoint, if any.

    If ``keep.best`` seems misspelt, the list has the best checkpoint for each saved metric, so that none is deleted.
    """
    rules = (
        [replace(keep, best=name) for name in _metric_names(entries) if name]
        if doubt_about_best(entries, keep)
        else [keep]
    )
    return list(filter(None, (best(entries, rule) for rule in rules)))


def _metric_names(entries: Sequence[Entry]) -> set[str]:
    return {name for each in entries for name in each.labels.metrics}
