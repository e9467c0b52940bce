"""python -m benchmarks [--repeats N] [ROW ...]"""

import argparse
import sys
import tempfile
import time
from pathlib import Path

from .launchers import Runner
from .rows import ROWS
from .table import Comparison, Result, hardware, markdown


def main() -> int:
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description="Print the benchmark as Markdown.")
    parser.add_argument("rows", nargs="*", metavar="ROW", help=f"any of {', '.join(ROWS)}; all by default")
    parser.add_argument("--repeats", type=int, default=3, help="samples per figure (default: 3)")
    arguments = parser.parse_args()
    if unknown := [name for name in arguments.rows if name not in ROWS]:
        parser.error(f"there is no row {unknown[0]!r}; choose from {', '.join(ROWS)}")
    if arguments.repeats < 1:
        parser.error(f"--repeats must be at least 1, got {arguments.repeats}")
    if sys.platform != "linux":
        parser.error("the benchmark reads memory from /proc, and so needs Linux")

    machine = hardware()
    findings: list[Result | Comparison] = []
    broken = []
    with tempfile.TemporaryDirectory() as scratch:
        for name in arguments.rows or ROWS:
            began = time.monotonic()
            try:
                findings += ROWS[name](Runner(Path(scratch)), arguments.repeats)
            except Exception as error:  # The minutes spent on the other rows should not be lost.
                broken.append(name)
                print(f"{name}: {type(error).__name__}: {error}", file=sys.stderr)
            print(f"{name} took {time.monotonic() - began:.0f} s", file=sys.stderr)
    print(f"{markdown(findings)}\n\n{machine}")
    if broken:
        print(f"\nCould not be measured: {', '.join(broken)}.")
    return 1 if broken else 0


if __name__ == "__main__":
    sys.exit(main())
