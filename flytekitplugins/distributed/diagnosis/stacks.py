"""Python stacks of many ranks, made short enough to read."""

import os
import re
import traceback
from collections.abc import Mapping, Sequence
from pathlib import Path

from .faults import name_ranks

#: File, line and function.
Frame = tuple[str, int, str]

_MOST_FRAMES = 60
_PACKAGE = f"{Path(__file__).parents[1]}{os.sep}"
_MACHINERY = ("<string>", "<frozen ", "runpy.py", f"{os.sep}asyncio{os.sep}")


def users_part(frames: Sequence[Frame]) -> list[Frame]:
    """The frames, outermost first, from the first one that this package called and that is not its own."""
    inside = False
    for index, (file, _, _) in enumerate(frames):
        if file.startswith(_PACKAGE):
            inside = True
        elif inside and not any(part in file for part in _MACHINERY):
            frames = frames[index:]
            break
    return list(frames[-_MOST_FRAMES:])


def format_frames(frames: Sequence[Frame]) -> str:
    return "".join(traceback.format_list([traceback.FrameSummary(*frame) for frame in frames])).rstrip()


def parse_faulthandler(dump: str) -> list[Frame]:
    """The main thread's frames, outermost first. faulthandler writes that thread last and its frames backwards."""
    thread = re.split(r"^(?:Current thread|Thread) .*$", dump, flags=re.MULTILINE)[-1]
    found = re.findall(r'^  File "(.*)", line ([0-9]+) in (.*)$', thread, flags=re.MULTILINE)
    return [(file, int(line), function) for file, line, function in reversed(found)]


def group(stacks: Mapping[int, str], world_size: int) -> list[tuple[list[int], str]]:
    """Ranks with equal stacks together, the odd one first. Ranks that gave no stack are the oddest."""
    groups: dict[str, list[int]] = {}
    for rank in range(world_size):
        groups.setdefault(stacks.get(rank, ""), []).append(rank)

    def oddness(item: tuple[str, list[int]]) -> tuple[bool, int, bool]:
        # Between groups of one size, ranks that wait for their peers are the victims.
        stack, ranks = item
        return bool(stack), len(ranks), bool(re.search(r"[/\\]distributed[/\\]|all_?reduce|barrier", stack, re.I))

    return [(ranks, stack) for stack, ranks in sorted(groups.items(), key=oddness)]


def format_groups(groups: Sequence[tuple[list[int], str]]) -> str:
    silent = "  no answer: the process is stopped or its host is frozen"
    return "\n".join(f"Stack of {name_ranks(ranks)}:\n{stack or silent}" for ranks, stack in groups)
