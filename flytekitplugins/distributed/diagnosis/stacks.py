"""Shortens and groups the Python stacks of many ranks, so that the odd rank stands out."""

import os
import re
import traceback
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from ..frameworks.collectives import CollectiveRecord
from .faults import Fault, name_ranks

#: A stack frame: its file, line number and function name.
Frame = tuple[str, int, str]


@dataclass(frozen=True)
class BarrierName:
    """The name of one of the plugin's barriers. Ranks pass a barrier only if they all give the same name."""

    #: What the rank has done to reach the barrier. It completes the sentence "rank 3 has ..." in an error.
    text: str
    #: Why the rank is at the barrier: the task's function has returned, the user's code has called a method that all
    #: ranks must call, or the plugin synchronises internally.
    reason: Literal["return", "call", "internal"] = "internal"


RETURNED = BarrierName("returned from the function", "return")

_MOST_FRAMES = 60
_PACKAGE = f"{Path(__file__).parents[1]}{os.sep}"
_MACHINERY = ("<string>", "<frozen ", "runpy.py", "contextlib.py", f"{os.sep}asyncio{os.sep}")


@dataclass(frozen=True)
class RankState:
    """What the coordinator knows of where a rank is: its stack, its recent collectives and its barrier."""

    stack: str = ""
    record: CollectiveRecord | None = None
    #: The plugin's barrier at which the rank waits, if any.
    barrier: BarrierName | None = None
    #: The exception whose `except` or `finally` block the rank is in, if any.
    handling: Fault | None = None

    @property
    def text(self) -> str:
        lines = [self.stack] if self.stack and self.barrier != RETURNED else []
        if self.handling:
            lines.append(f"  while cleaning up after it {self.handling.summary}")
        if self.barrier:
            lines.append(f"  has {self.barrier.text}, and waits for the other ranks")
        return "\n".join(lines)


def users_part(frames: Sequence[Frame]) -> list[Frame]:
    """Returns the frames from the start of the user's code on, without the plugin's frames that led to it."""
    inside = False
    for index, (file, _, _) in enumerate(frames):
        if file.startswith(_PACKAGE):
            inside = True
        elif inside and not any(part in file for part in _MACHINERY):
            frames = frames[index:]
            break
    return list(frames[-_MOST_FRAMES:])


def format_stack(frames: Sequence[Frame]) -> str:
    """Formats a stack without the plugin's frames, or its innermost frame if none is left.

    Deep ones lose the middle.
    """
    first = next((index for index, frame in enumerate(frames) if frame[0].startswith(_PACKAGE)), 0)
    called = frames[first:]
    kept = [each for each in called if not each[0].startswith(_PACKAGE) and not any(x in each[0] for x in _MACHINERY)]
    lines = traceback.format_list([traceback.FrameSummary(*frame) for frame in kept or called[-1:]])
    if len(lines) > _MOST_FRAMES:
        lines[_MOST_FRAMES // 3 : -_MOST_FRAMES * 2 // 3] = [f"  [... {len(lines) - _MOST_FRAMES} frames ...]\n"]
    return "".join(lines).rstrip()


def parse_faulthandler(dump: str) -> list[Frame]:
    """Returns the main thread's frames from a faulthandler dump, outermost first.

    faulthandler writes the main thread last, and its frames innermost first.
    """
    thread = re.split(r"^(?:Current thread|Thread) .*$", dump, flags=re.MULTILINE)[-1]
    found = re.findall(r'^  File "(.*)", line ([0-9]+) in (.*)$', thread, flags=re.MULTILINE)
    return [(file, int(line), function) for file, line, function in reversed(found)]


def group(ranks: Mapping[int, RankState], shown: Iterable[int]) -> list[tuple[list[int], str]]:
    """Groups the ranks by equal stacks, most suspicious first: ranks that sent no stack, then the smallest groups."""
    groups: dict[str, list[int]] = {}
    for rank in shown:
        groups.setdefault(ranks.get(rank, RankState()).text, []).append(rank)

    def oddness(item: tuple[str, list[int]]) -> tuple[bool, int, bool, bool]:
        # Among groups of equal size, those that wait in a collective or at a barrier are victims, and come last.
        text, members = item
        first = ranks.get(members[0], RankState())
        is_in_collective = re.search(r"[/\\]distributed[/\\]|all_?reduce|barrier|backward", first.stack, re.I)
        return bool(text), len(members), bool(is_in_collective and not first.barrier), bool(first.barrier)

    return [(members, text) for text, members in sorted(groups.items(), key=oddness)]


def format_groups(groups: Sequence[tuple[list[int], str]]) -> str:
    silent = "  no answer: the process is stopped or its host is frozen"
    return "\n".join(f"Stack of {name_ranks(ranks)}:\n{stack or silent}" for ranks, stack in groups)
