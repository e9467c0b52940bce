"""What the ranks of a host share of their inputs, and what they do not."""

import hashlib
import os
import random
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pytest
import torch
from flytekit import FlyteDirectory, FlyteFile, task

from flytekitplugins.distributed import Distributed, get_context


@task(task_config=Distributed(nproc_per_node=2, output_rank="all"))
def changes_in_place(tensor: torch.Tensor, items: list[int]) -> tuple[list[float], list[float], torch.Tensor]:
    ctx = get_context()
    ctx.init_process_group()
    ctx.init_process_group()  # A second call does nothing.
    tensor += ctx.rank + 1
    items.append(1)
    torch.distributed.all_reduce(total := torch.ones(1, device=ctx.device))
    return [tensor.item() * len(items)], [random.random(), np.random.rand(), torch.rand(1).item()], total.cpu()


def test_each_rank_has_a_private_copy_and_its_own_randomness_and_equal_tensors_count_once():
    tensor = torch.zeros(1)
    changed, draws, total = changes_in_place(tensor=tensor, items=[])
    assert (changed, tensor.item()) == ([1, 2], 0)
    assert len(set(draws)) == 6
    assert total.tolist() == [2]


@dataclass
class Files:
    file: FlyteFile
    folder: FlyteDirectory


def digest(path):
    return hashlib.sha256(path.read_bytes()).hexdigest()


@task(task_config=Distributed(nnodes=2, nproc_per_node=2, output_rank="all"))
def reads(
    raced: FlyteFile,
    folder: FlyteDirectory,
    again: FlyteDirectory,
    files: Files,
    listed: list[FlyteFile],
    absent: FlyteFile,
) -> tuple[list[str], list[str], list[str]]:
    """Returns this rank's paths, and the digests and inodes of its files."""
    ctx = get_context()
    ctx.init_process_group()
    torch.distributed.barrier()
    # The ranks of a host download these two at the same moment.
    first = [digest(Path(raced)), digest(Path(files.folder, "inner", "part"))]
    inputs = [folder, files.folder, raced, files.file, *listed]
    if ctx.local_rank == 0:
        for each in inputs:
            each.download()
    torch.distributed.barrier()
    paths = [*(Path(each.path, "inner", "part") for each in inputs[:2]), *(Path(each.path) for each in inputs[2:])]
    assert os.listdir(again.path) == [] and Path(listed[0]).name == "file"
    inodes = " ".join(str(path.stat().st_ino) for path in paths)
    return [" ".join(map(os.fspath, inputs))], [*first, *map(digest, paths)], [inodes]


@pytest.mark.slow
def test_remote_inputs_are_downloaded_lazily_whole_and_once_per_host_to_one_path(blobstore, monkeypatch):
    monkeypatch.setenv("AWS_ENDPOINT_URL", blobstore.local_url)
    data = os.urandom(3 * 2**20)
    for name in ("file", "folder/inner/part"):
        blobstore.write(f"{blobstore.prefix}/{name}", data)
    file, folder = FlyteFile(f"{blobstore.prefix}/file"), FlyteDirectory(f"{blobstore.prefix}/folder")
    absent = FlyteFile(f"{blobstore.prefix}/absent")

    paths, digests, inodes = reads(
        raced=file, folder=folder, again=folder, files=Files(file, folder), listed=[file, file], absent=absent
    )

    assert set(digests) == {hashlib.sha256(data).hexdigest()}
    for seen in (paths, inodes):
        assert seen[0] == seen[1] != seen[2] == seen[3]
    assert len(set(inodes[0].split())) == 2
