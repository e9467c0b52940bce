"""The one task of local_cases.py whose ranks need pandas."""

import random
import tempfile
from pathlib import Path

import flyte
import pandas as pd
from flyte.io import Dir

from flytekitplugins.distributed import get_context
from flytekitplugins.distributed.flyte2 import Distributed

three = flyte.TaskEnvironment("three", plugin_config=Distributed(nproc_per_node=3, output_rank="all"))


@three.task
def parts() -> tuple[Dir, pd.DataFrame, int]:
    random.seed(0)  # The SDK draws the names of its uploads from this generator.
    rank, folder = get_context().rank, Path(tempfile.mkdtemp())
    (folder / f"part-{rank}").write_text("part")
    return Dir.from_local_sync(folder), pd.DataFrame({"rank": [rank]}), 7 if rank == 2 else None
