"""Lightning on two hosts. Its Trainer finds the ranks that are already running and starts none of its own.

pyflyte run examples/lightning_digits.py train

With the callback, a restart or a retry goes on from the last epoch, or from the step at which the job was stopped.
"""

import lightning
import torch
from flytekit import current_context, task
from sklearn.datasets import load_digits
from torch.utils.data import DataLoader, TensorDataset

from flytekitplugins.distributed import Distributed, get_context
from flytekitplugins.distributed.integrations import LightningCallback


class Classifier(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.layers = torch.nn.Sequential(torch.nn.Linear(64, 64), torch.nn.ReLU(), torch.nn.Linear(64, 10))

    def training_step(self, batch):
        images, labels = batch
        loss = torch.nn.functional.cross_entropy(self.layers(images), labels)
        self.log("loss", loss)
        return loss

    def configure_optimizers(self):
        return torch.optim.Adam(self.parameters(), lr=0.01)


@task(task_config=Distributed(nnodes=2, max_restarts=1), retries=3)
def train(epochs: int = 8) -> float:
    """Return the accuracy on images that were held out."""
    ctx = get_context()
    digits = load_digits()
    images, labels = torch.tensor(digits.data / 16, dtype=torch.float32), torch.tensor(digits.target)

    torch.manual_seed(0)
    model, callback = Classifier(), LightningCallback()
    trainer = lightning.Trainer(
        accelerator=ctx.device.type,
        strategy="ddp",
        num_nodes=ctx.nnodes,
        devices=ctx.local_world_size,
        max_epochs=epochs,
        callbacks=[callback],
        default_root_dir=current_context().working_directory,
        logger=False,
        enable_progress_bar=False,
    )
    loader = DataLoader(TensorDataset(images[:1536], labels[:1536]), batch_size=32, shuffle=True)
    trainer.fit(model, loader, ckpt_path=callback.resume_path)

    checksum = sum(weights.abs().sum().item() for weights in model.parameters())
    print(f"one of {trainer.world_size} replicas, weights {checksum:.4f}")
    return (model.layers(images[1536:]).argmax(dim=1) == labels[1536:]).float().mean().item()
