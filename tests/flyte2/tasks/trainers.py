"""Run as a script, it trains with the trainer that it is given, once undisturbed and once through a stop signal."""

import sys
import tempfile

import flyte
import torch

from flytekitplugins.distributed import get_context, integrations
from flytekitplugins.distributed.flyte2 import Distributed
from tests.integrations.mishaps import befall

env = flyte.TaskEnvironment("trainers", plugin_config=Distributed(nnodes=2))


def fit_with_lightning(layers, data, folder, mishaps):
    import lightning

    class Model(lightning.LightningModule):
        def training_step(self, batch):
            befall(mishaps, f"step {self.global_step + 1}")
            return self.layers(batch).square().mean()

        def configure_optimizers(self):
            return torch.optim.Adam(self.parameters())

    model, callback = Model(), integrations.LightningCallback()
    model.layers = layers
    options = {"accelerator": "cpu", "strategy": "ddp", "num_nodes": 2, "devices": 1, "logger": False}
    trainer = lightning.Trainer(max_epochs=2, callbacks=[callback], default_root_dir=folder, **options)
    trainer.fit(model, torch.utils.data.DataLoader(data, batch_size=2, shuffle=True), ckpt_path=callback.resume_path)


def fit_with_huggingface(layers, data, folder, mishaps):
    import transformers

    class Model(torch.nn.Module):
        def forward(self, inputs):
            befall(mishaps, f"step {trainer.state.global_step + 1}")
            return {"loss": self.layers(inputs).square().mean()}

    model, callback = Model(), integrations.HuggingFaceCallback()
    model.layers = layers
    arguments = transformers.TrainingArguments(folder, max_steps=8, per_device_train_batch_size=2, use_cpu=True)
    trainer = transformers.Trainer(
        model, arguments, train_dataset=[{"inputs": each} for each in data], callbacks=[callback]
    )
    trainer.train(resume_from_checkpoint=callback.resume_path)


@env.task(retries=1)
def train(trainer: str, mishaps: dict[str, str]) -> str:
    torch.manual_seed(0)
    layers, data = torch.nn.Sequential(torch.nn.Dropout(0.3), torch.nn.Linear(4, 1)), torch.randn(16, 4)
    fit = {"lightning": fit_with_lightning, "huggingface": fit_with_huggingface}[trainer]
    with tempfile.TemporaryDirectory() as folder:
        fit(layers, data, folder, mishaps)
    assert "flytekit" not in sys.modules and get_context().world_size == 2
    return str([each.tolist() for each in layers.parameters()])


if __name__ == "__main__":
    flyte.init()
    for mishaps in ({}, {"step 3": "stop"}):
        print("weights:", flyte.with_runcontext(mode="local").run(train, sys.argv[1], mishaps).outputs()[0])
