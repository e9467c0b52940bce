"""The benchmark still runs against today's code and judges its figures rightly. No speed is asserted here."""

import random
import re
import subprocess
import sys
from pathlib import Path

import pytest

from benchmarks.launchers import Launcher
from benchmarks.samples import interval
from benchmarks.table import compared, markdown, ratio


def test_a_ratio_is_judged_in_the_direction_of_its_target():
    findings = [
        ratio("time", [3], [4], "s", 0.5),
        ratio("rate", [990, 990], [1000, 1000], "steps/s", 0.98, at_least=True),
        ratio("noisy", [1, 4], [2, 2], "s", 1),
        compared("time", {Launcher.OURS: [3], Launcher.ELASTIC: [2, 8]}, "s"),
    ]
    lines = markdown(findings).splitlines()
    assert "| time | 3 s / 4 s | 0.750 | one sample | at most 0.5 | **no** |" in lines
    assert "| rate | 990 steps/s / 1,000 steps/s | 0.990 | 0.990 to 0.990 | at least 0.98 | yes |" in lines
    assert lines[4].endswith("| at most 1 | within the interval |")
    assert "| time | 3 s | - | 4 s | - | - |" in lines


def test_an_interval_holds_the_true_ratio_95_times_in_100():
    draw, held = random.Random(0), 0
    for _ in range(1000):
        low, high = interval(*([size * draw.lognormvariate(0, 0.2) for _ in range(5)] for size in (3, 2)))
        held += low < 1.5 < high
    assert 930 < held < 975


@pytest.mark.slow
def test_the_simulated_hosts_still_speak_the_coordinators_protocol():
    command = [sys.executable, "-m", "benchmarks", "hosts", "--repeats", "1"]
    done = subprocess.run(command, cwd=Path(__file__).parents[1], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    assert re.search(r"1,000 simulated hosts / 100 \| [0-9.]+ s / [0-9.]+ s", done.stdout)
