"""Calls the all-reduce on four ranks under Flyte 2, and prints the seconds of each call: flyte2_calls.py COUNT."""

import sys
import tempfile
import time

import flyte
import workloads

from flytekitplugins.distributed.flyte2 import Distributed

env = flyte.TaskEnvironment("benchmark", plugin_config=Distributed(nproc_per_node=4))


@env.task
def work(folder: str) -> None:
    workloads.run("all_reduce", folder, 4)


if __name__ == "__main__":
    flyte.init()
    with tempfile.TemporaryDirectory() as folder:
        for _ in range(int(sys.argv[1])):
            began = time.perf_counter()
            flyte.with_runcontext(mode="local").run(work, folder)
            print(time.perf_counter() - began)
