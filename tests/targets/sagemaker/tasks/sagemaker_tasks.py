"""The tasks that the SageMaker tests register."""

import os
import time
from dataclasses import dataclass
from pathlib import Path

from flytekit import FlyteDirectory, FlyteFile, current_context, task
from flytekit.exceptions.user import FlyteRecoverableException

from flytekitplugins.distributed import Distributed, SageMaker

ROLE = "arn:aws:iam::111122223333:role/training"


def on(nnodes, *, role_arn=ROLE, launch=None, **options):
    target = SageMaker(instance_type="ml.m5.large", role_arn=role_arn, **options)
    return Distributed(nnodes=nnodes, target=target, **(launch or {}))


@task(task_config=on(2))
def pair() -> None:
    pass


@task(task_config=on(1, region="eu-west-1"))
def single() -> None:
    pass


@task(task_config=on(1, role_arn=None, tags={"team": "vision", "note": ""}))
def without_role() -> None:
    pass


@task(task_config=on(3, shell=True))
def shell_default() -> None:
    pass


@task(task_config=on(3, shell=True, shell_hosts=3))
def shell_all() -> None:
    pass


@task(task_config=on(3, shell=True, shell_hosts=1, shell_wait=3600))
def shell_first() -> None:
    pass


@task(task_config=on(1, shell=True, shell_wait=1))
def shell_single() -> None:
    pass


@task(task_config=on(2, launch={"nproc_per_node": 2}))
def fail() -> None:
    if current_context().distributed_training_context.rank == 3:
        raise ValueError("the loss is NaN " + "x" * 5000)
    time.sleep(3600)


@task(task_config=on(1))
def explain() -> None:
    Path(os.environ["SM_OUTPUT_FAILURE"]).write_text("shard 7 is corrupt")
    raise FlyteRecoverableException("y" * 5000)


@task(task_config=on(2, spot=True))
def resume() -> list[int]:
    """Trains until it is stopped; after that it returns the step it found and each rank's part of it."""
    ctx = current_context().distributed_training_context
    if checkpoint := ctx.load_checkpoint():
        return [checkpoint.step, *(int(Path(checkpoint.path, f"rank{rank}").read_text()) for rank in range(2))]
    step = 0
    print("training", flush=True)
    while not ctx.should_stop():
        step += 1
        time.sleep(0.05)
    with ctx.save_checkpoint(step) as folder:
        Path(folder, f"rank{ctx.rank}").write_text(str(step))
    print(f"saved step {step}", flush=True)
    return []


@task(task_config=on(1, launch={"framework": "mpi", "nproc_per_node": 4}))
def mpi_ranks() -> list[int]:
    from mpi4py import MPI

    return MPI.COMM_WORLD.allgather(MPI.COMM_WORLD.Get_rank())


@dataclass
class Corpus:
    name: str
    file: FlyteFile
    folders: dict[str, list[FlyteDirectory]]


@task(
    # The tags make the registered config longer than a variable of SageMaker's may be.
    task_config=on(1, tags={f"key{number}": "v" * 200 for number in range(3)}),
    container_image="111122223333.dkr.ecr.us-east-1.amazonaws.com/train:1",
)
def echo(
    words: list[str], flag: bool, file: FlyteFile, folder: FlyteDirectory, corpus: Corpus
) -> tuple[str, FlyteFile]:
    print("a line with [bold]markup[/bold]")
    texts = [Path(file).read_text(), Path(folder, "part").read_text(), Path(corpus.file).read_text()]
    texts.append(Path(corpus.folders["a"][0], "part").read_text())
    result = Path(current_context().working_directory, "result")
    result.write_text(" ".join(texts))
    return repr((words, flag, os.environ["TRAINING_JOB_NAME"])), FlyteFile(str(result))


@task(task_config=on(2, launch={"framework": "tensorflow"}))
def keras(epochs: int) -> float:
    import keras_digits

    return keras_digits.train.task_function(epochs)
