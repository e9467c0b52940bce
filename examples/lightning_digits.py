"""Lightning on two hosts. Its Trainer finds the ranks that are already running and starts none of its own.

pyflyte run examples/lightning_digits.py train
"""

import lightning
import torch
from flytekit import current_context, task
from sklearn.datasets import load_digits
from torch.utils.data import DataLoader, TensorDataset

from flytekitplugins.distributed import Distributed


class Classifier(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.layers = torch.nn.Sequential(torch.nn.Linear(64, 64), torch.nn.ReLU(), torch.nn.Linear(64, 10))

    def training_step(self, batch):
        images, labels = batch
        loss = torch.nn.functional.cross_entropy(self.layers(images), labels)
        current_context().distributed_training_context.report(self.global_step, loss=loss.item())
        return loss

    def configure_optimizers(self):
        return torch.optim.Adam(self.parameters(), lr=0.01)


@task(task_config=Distributed(nnodes=2))
def train(epochs: int = 8) -> float:
    """Return the accuracy on images that were held out."""
    ctx = current_context().distributed_training_context
    digits = load_digits()
    images, labels = torch.tensor(digits.data / 16, dtype=torch.float32), torch.tensor(digits.target)

    torch.manual_seed(0)
    model = Classifier()
    trainer = lightning.Trainer(
        accelerator=ctx.device.type,
        strategy="ddp",
        num_nodes=ctx.nnodes,
        devices=ctx.local_world_size,
        max_epochs=epochs,
        barebones=True,  # No progress bar, logs or checkpoints of Lightning's own.
    )
    trainer.fit(model, DataLoader(TensorDataset(images[:1536], labels[:1536]), batch_size=32, shuffle=True))

    checksum = sum(weights.abs().sum().item() for weights in model.parameters())
    print(f"one of {trainer.world_size} replicas, weights {checksum:.4f}")
    return (model.layers(images[1536:]).argmax(dim=1) == labels[1536:]).float().mean().item()
