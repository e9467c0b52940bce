"""Expands Slurm's compressed node lists and task counts, since ``scontrol`` is often missing in a container."""

import itertools
import math
import re

from ..errors import ClusterError
from .variables import excerpt

MAX_HOSTS = 100_000

_NAME = re.compile(r"(?:[^\s,\[\]]|\[[^\[\]]*\])+")
_RANGE = re.compile(r"([0-9]{1,18})(?:-([0-9]{1,18}))?")
_REPEAT = re.compile(r"([0-9]{1,9})(?:\(x([0-9]{1,9})\))?")


def expand_hosts(nodelist: str, source: str) -> list[str]:
    """Expands a Slurm node list such as ``n[08-10],gpu`` to n08, n09, n10, gpu, keeping order and zero padding."""
    malformed = ClusterError(f"{source} is not a Slurm node list such as node[01-04],gpu7: {excerpt(nodelist)}.")
    # The node list's brackets are checked first, since parsing takes quadratic time if one is unclosed.
    if not re.fullmatch(r"(?:\[\])*", re.sub(r"[^\[\]]", "", nodelist)):
        raise malformed
    names = []
    for name in _NAME.findall(nodelist):
        pieces = re.split(r"\[(.*?)\]", name, flags=re.DOTALL)
        brackets = []
        for bracket in pieces[1::2]:
            spans = []
            for span in bracket.split(","):
                match = _RANGE.fullmatch(span)
                if not match or int(match[1]) > int(match[2] or match[1]):
                    raise malformed
                spans.append((range(int(match[1]), int(match[2] or match[1]) + 1), len(match[1])))
            brackets.append(spans)
        names.append((pieces[::2], brackets))
    if not names:
        raise malformed
    count = sum(math.prod(sum(len(numbers) for numbers, _ in spans) for spans in brackets) for _, brackets in names)
    _check_count(count, source, nodelist)

    hosts = []
    for literals, brackets in names:
        choices = [[f"{n:0{width}}" for numbers, width in spans for n in numbers] for spans in brackets]
        # In a Slurm name with several bracketed ranges, the last varies fastest, then the first, the second and so on.
        for picked in itertools.product(*reversed(choices[:-1]), *choices[-1:]):
            chosen = (*reversed(picked[:-1]), *picked[-1:], "")
            hosts.append("".join(literal + digits for literal, digits in zip(literals, chosen, strict=True)))
    return hosts


def expand_counts(counts: str, source: str) -> list[int]:
    """Expands Slurm's task counts per node, such as ``2(x3),1``, to 2, 2, 2, 1."""
    runs = []
    for run in counts.split(","):
        match = _REPEAT.fullmatch(run.strip())
        if not match:
            raise ClusterError(f"{source} is not a list of task counts such as 2(x3),1: {excerpt(counts)}.")
        runs.append((int(match[1]), int(match[2] or 1)))
    _check_count(sum(repeats for _, repeats in runs), source, counts)
    return [tasks for tasks, repeats in runs for _ in range(repeats)]


def _check_count(count: int, source: str, value: str) -> None:
    if count > MAX_HOSTS:
        raise ClusterError(f"{source} names more than {MAX_HOSTS:,} hosts, which must be a mistake: {excerpt(value)}.")
