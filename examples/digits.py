"""DistributedDataParallel on scikit-learn's handwritten digits: prepare, train on 2 x 2 ranks, evaluate.

pyflyte run examples/digits.py digits
"""

from dataclasses import dataclass
from pathlib import Path

import torch
from flytekit import FlyteFile, current_context, task, workflow
from torch import nn

from flytekitplugins.distributed import Distributed, get_context

BATCH = 96


@dataclass
class Digits:
    train: FlyteFile
    test: FlyteFile


def network() -> nn.Module:
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(64, 64), nn.ReLU(), nn.Linear(64, 10))


@task
def prepare() -> Digits:
    from sklearn.datasets import load_digits

    images, labels = load_digits(return_X_y=True)
    images, labels = torch.tensor(images / 16, dtype=torch.float32), torch.tensor(labels)
    order = torch.randperm(len(labels), generator=torch.Generator().manual_seed(0))
    folder = Path(current_context().working_directory)
    for name, rows in (("train", order[: 15 * BATCH]), ("test", order[15 * BATCH :])):
        torch.save((images[rows], labels[rows]), folder / name)
    return Digits(train=FlyteFile(str(folder / "train")), test=FlyteFile(str(folder / "test")))


@task(task_config=Distributed(nnodes=2, nproc_per_node=2))
def train(data: Digits, epochs: int) -> FlyteFile:
    ctx = get_context()
    ctx.init_process_group()
    images, labels = torch.load(data.train.download(), map_location=ctx.device)
    model = nn.parallel.DistributedDataParallel(network().to(ctx.device))
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.9)

    batches = ctx.batch_sampler(len(labels), BATCH, shuffle=False)  # prepare() has shuffled the rows.
    for step, rows in ctx.steps(epochs * len(batches), {"model": model, "optimizer": optimizer}, batches):
        loss = nn.functional.cross_entropy(model(images[rows]), labels[rows])
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        ctx.report(step, loss=loss)
        if ctx.is_main and step % len(batches) == 0:
            print(
                f"epoch {step // len(batches)}: loss {loss.item():.3f} on {ctx.nnodes} x {ctx.local_world_size} ranks"
            )

    weights = Path(current_context().working_directory, "weights.pt")
    if ctx.is_main:
        torch.save(model.module.cpu().state_dict(), weights)
    return FlyteFile(str(weights))


@task
def evaluate(data: Digits, weights: FlyteFile) -> float:
    model = network()
    model.load_state_dict(torch.load(weights.download()))
    images, labels = torch.load(data.test.download())
    accuracy = (model(images).argmax(dim=1) == labels).float().mean().item()
    print(f"held-out accuracy: {accuracy:.3f}")
    return accuracy


@workflow
def digits(epochs: int = 8) -> float:
    data = prepare()
    return evaluate(data=data, weights=train(data=data, epochs=epochs))
