"""The results as Markdown: each ratio against its target, then the figures behind them."""

import os
import platform
import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from importlib.metadata import version
from pathlib import Path
from statistics import geometric_mean
from typing import Literal

import psutil

from .launchers import Launcher
from .samples import Interval, Samples, interval


@dataclass(frozen=True)
class Result:
    figure: str
    value: float
    bound: Literal["at most", "at least"]
    target: float
    #: How ``value`` came about, such as "3.1 s / 9.8 s".
    basis: str
    interval: Interval | None

    @property
    def verdict(self) -> str:
        ends = self.interval or (self.value,)
        met = {end <= self.target if self.bound == "at most" else end >= self.target for end in ends}
        return "within the interval" if len(met) == 2 else "yes" if met == {True} else "**no**"


@dataclass(frozen=True)
class Comparison:
    figure: str
    cells: Mapping[Launcher, str]


def ratio(
    figure: str,
    ours: Samples,
    other: Samples,
    unit: str,
    target: float,
    *,
    at_least: bool = False,
    paired: bool = False,
) -> Result:
    value, basis = geometric_mean(ours) / geometric_mean(other), f"{amount(ours, unit)} / {amount(other, unit)}"
    return Result(
        figure, value, "at least" if at_least else "at most", target, basis, interval(ours, other, paired=paired)
    )


def compared(figure: str, values: Mapping[Launcher, Samples], unit: str) -> Comparison:
    return Comparison(figure, {launcher: amount(samples, unit) for launcher, samples in values.items()})


def amount(samples: Samples, unit: str) -> str:
    value = geometric_mean(samples)
    return f"{value:,.0f} {unit}" if value >= 100 else f"{value:.3g} {unit}"


def markdown(findings: Sequence[Result | Comparison]) -> str:
    results = [
        (r.figure, r.basis, f"{r.value:.3f}", _span(r.interval), f"{r.bound} {r.target:g}", r.verdict)
        for r in findings
        if isinstance(r, Result)
    ]
    comparisons = [
        (c.figure, *(c.cells.get(launcher, "-") for launcher in Launcher))
        for c in findings
        if isinstance(c, Comparison)
    ]
    tables = [_table(("Figure", "Measured", "Result", "95% interval", "Target", "Met"), results)]
    if comparisons:
        tables.append(_table(("Figure", *(launcher.value for launcher in Launcher)), comparisons))
    return "\n\n".join(tables)


def hardware() -> str:
    model = re.search(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text())
    packages = ", ".join(
        f"{name} {version(name)}" for name in ("torch", "flytekit", "flyte", "flytekitplugins-kfpytorch")
    )
    return (
        f"{len(os.sched_getaffinity(0))} cores of {model[1] if model else platform.machine()}, "
        f"{psutil.virtual_memory().total / 2**30:.0f} GiB, {platform.system()}, Python {platform.python_version()}, "
        f"{packages}. Load average at the start: {os.getloadavg()[0]:.1f}."
    )


def _span(ends: Interval | None) -> str:
    return f"{ends[0]:.3f} to {ends[1]:.3f}" if ends else "one sample"


def _table(header: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    return "\n".join(f"| {' | '.join(row)} |" for row in (header, ["---"] * len(header), *rows))
