"""digits.py for Flyte 2: the same data, training and weights, on 2 x 2 ranks.

flyte run --local examples/flyte2_digits.py digits
"""

import tempfile
from pathlib import Path

import flyte
import torch
from flyte.io import File
from torch import nn

from flytekitplugins.distributed import get_context
from flytekitplugins.distributed.flyte2 import Distributed

BATCH = 96

ranks = flyte.TaskEnvironment("ranks", plugin_config=Distributed(nnodes=2, nproc_per_node=2))
driver = flyte.TaskEnvironment("driver", depends_on=[ranks])


def network() -> nn.Module:
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(64, 64), nn.ReLU(), nn.Linear(64, 10))


def stored(value: object, name: str) -> File:
    torch.save(value, path := Path(tempfile.mkdtemp(), name))
    return File.from_local_sync(path)


@ranks.task(report=True)
def train(data: File, epochs: int) -> File | None:
    ctx = get_context()
    ctx.init_process_group()
    images, labels = torch.load(data.download_sync(), map_location=ctx.device)
    model = nn.parallel.DistributedDataParallel(network().to(ctx.device))
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.9)

    batches = ctx.batch_sampler(len(labels), BATCH, shuffle=False)  # digits() has shuffled the rows.
    for step, rows in ctx.steps(epochs * len(batches), {"model": model, "optimizer": optimizer}, batches):
        loss = nn.functional.cross_entropy(model(images[rows]), labels[rows])
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        ctx.report(step, loss=loss)
    return stored(model.module.cpu().state_dict(), "weights.pt") if ctx.is_main else None


@driver.task
def digits(epochs: int = 8) -> float:
    from sklearn.datasets import load_digits

    images, labels = load_digits(return_X_y=True)
    images, labels = torch.tensor(images / 16, dtype=torch.float32), torch.tensor(labels)
    order = torch.randperm(len(labels), generator=torch.Generator().manual_seed(0))
    seen, held_out = order[: 15 * BATCH], order[15 * BATCH :]
    weights = train(stored((images[seen], labels[seen]), "train.pt"), epochs)

    model = network()
    model.load_state_dict(torch.load(weights.download_sync()))
    accuracy = (model(images[held_out]).argmax(dim=1) == labels[held_out]).float().mean().item()
    print(f"held-out accuracy: {accuracy:.3f}, with the weights in {weights.path}")
    return accuracy
