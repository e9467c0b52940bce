"""Stores and fetches plain files, and prints what that took: transfers.py MODE FILES MIB_PER_FILE.

"ours" and "bare" print the seconds to store and to fetch. "memory" prints the MiB that a save adds to the task process.
"""

import os
import random
import re
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import obstore
from flytekit import task
from obstore.store import S3Store

from flytekitplugins.distributed import Distributed, get_context

PART, REQUESTS = 8 * 2**20, 32
URI = os.environ["BENCHMARK_URI"]
CONFIG = Distributed(nproc_per_node=1, checkpoint_dir=URI, inputs_may_change=True)


def fill(folder: Path, files: int, mebibytes: int) -> list[Path]:
    block, paths = random.Random(0).randbytes(2**20), [folder / str(number) for number in range(files)]
    for path in paths:
        with path.open("wb") as file:
            file.writelines([block] * mebibytes)
    return paths


@task(task_config=CONFIG)
def store(files: int, mebibytes: int) -> float:
    with get_context().save_checkpoint(1) as folder:
        fill(folder, files, mebibytes)
        began = time.perf_counter()
    return time.perf_counter() - began


@task(task_config=CONFIG)
def fetch(files: int) -> float:
    checkpoint, began = get_context().load_checkpoint(), time.perf_counter()
    assert len(list(checkpoint.path.iterdir())) == files
    return time.perf_counter() - began


@task(task_config=CONFIG)
def added_memory(mebibytes: int, process: int) -> float:
    def kibibytes(name: str) -> int:
        return int(re.search(rf"{name}:\s*(\d+)", Path(f"/proc/{process}/status").read_text())[1])

    with get_context().save_checkpoint(0) as folder:  # This one loads the cloud's libraries.
        fill(folder, 1, 0)
    Path(f"/proc/{process}/clear_refs").write_text("5")
    before = kibibytes("VmRSS")
    with get_context().save_checkpoint(1) as folder, (folder / "state").open("wb") as file:
        file.truncate(mebibytes * 2**20)
    return (kibibytes("VmHWM") - before) / 1024


def bare(files: int, mebibytes: int) -> tuple[float, float]:
    client = S3Store.from_url(URI, client_options={"allow_http": True})

    def get(path: Path, start: int) -> None:
        data = obstore.get_range(client, path.name, start=start, length=PART)
        with open(f"{path}.fetched", "r+b") as file:
            os.pwrite(file.fileno(), data, start)

    def put(path: Path) -> None:
        obstore.put(client, path.name, path, chunk_size=PART, max_concurrency=REQUESTS // files)
        Path(f"{path}.fetched").touch()

    with tempfile.TemporaryDirectory() as folder, ThreadPoolExecutor(REQUESTS) as pool:
        paths, began = fill(Path(folder), files, mebibytes), time.perf_counter()
        list(pool.map(put, paths))
        stored = time.perf_counter()
        parts = [(path, start) for path in paths for start in range(0, mebibytes * 2**20, PART)]
        list(pool.map(get, *zip(*parts, strict=True)))
        return stored - began, time.perf_counter() - stored


if __name__ == "__main__":
    mode, files, mebibytes = sys.argv[1], *map(int, sys.argv[2:])
    if mode == "ours":
        print(store(files=files, mebibytes=mebibytes), fetch(files=files))
    elif mode == "bare":
        print(*bare(files, mebibytes))
    else:
        print(added_memory(mebibytes=mebibytes, process=os.getpid()))
