"""Set-ups of Hugging Face's ``Trainer`` that between them use everything that its loop holds between steps."""

import random

import torch
import transformers
from flytekit import current_context
from packaging.version import Version
from torch import nn
from torch.utils.data import IterableDataset
from transformers.trainer_callback import ExportableState

from flytekitplugins.distributed import get_context
from flytekitplugins.distributed.integrations import HuggingFaceCallback

QUIET = {"use_cpu": True, "disable_tqdm": True, "report_to": "none", "dataloader_pin_memory": False}
COUNTS_SHORT_STEPS = Version(transformers.__version__) >= Version("4.57")
_GROUPED = {"group_by_length": True}
if not hasattr(transformers.TrainingArguments, "group_by_length"):
    _GROUPED = {"train_sampling_strategy": "group_by_length"}

CHOICES = {
    "ranks": [1, 2, 2, 2, 3],
    "name": [None, "a fold"],
    "data": ["shuffled", "noisy", "own generator", "grouped", "stream", "sharded stream"],
    "rows": [17, 36, 43],
    "workers": [0, 0, 1, "persistent"],
    "accumulation": [1, 1, 2, 3],
    "limit": [{"num_train_epochs": 3}, {"num_train_epochs": 2.5}, {"max_steps": 14}],
    "rhythm": [
        {"eval_strategy": "steps", "eval_steps": 2, "save_steps": 4, "load_best_model_at_end": True},
        {"eval_strategy": "epoch", "save_strategy": "epoch", "load_best_model_at_end": True},
        {"eval_strategy": "steps", "eval_steps": 3, "save_strategy": "best", "load_best_model_at_end": True},
        {"eval_strategy": "steps", "eval_steps": 3, "save_steps": 2},
        {"eval_strategy": "epoch", "save_steps": 3},
        {"eval_strategy": "steps", "eval_steps": 2, "save_strategy": "no"},
    ],
    "logging": [{"logging_steps": 4}, {"logging_strategy": "epoch"}],
    "scheduler": [
        {"warmup_steps": 3},
        {"lr_scheduler_type": "reduce_lr_on_plateau", "lr_scheduler_kwargs": {"patience": 0, "factor": 0.5}},
    ],
    "patience": [None, None, 2, 3],
    "save_total_limit": [None, 1],
    "eval_on_start": [False, True],
    "restore_callback_states_from_checkpoint": [False, True],
    "evaluations": [1, 1, 2],
}


def draw(seed):
    draws = random.Random(seed)
    setup = {name: draws.choice(values) for name, values in CHOICES.items()}
    # The rest leaves out what the trainer or the callback refuses, and what has no single right result.
    if "stream" in setup["data"]:
        setup["limit"] = {"max_steps": 14}
    if setup["workers"] == "persistent" and setup["data"] not in ("shuffled", "grouped"):
        setup["workers"] = 1
    if not COUNTS_SHORT_STEPS and setup["accumulation"] > 1:
        if "stream" not in setup["data"]:
            setup["rows"] = 36 if setup["accumulation"] * setup["ranks"] != 4 else 40
        elif "epoch" in setup["rhythm"].values():
            setup["accumulation"] = 1
    return setup


def rows(count):
    values = torch.randn(count, 4, generator=torch.Generator().manual_seed(count))
    # The sampler that groups by length reads input_ids.
    return [{"inputs": each, "input_ids": [0] * (1 + index % 5)} for index, each in enumerate(values)]


class Stream(IterableDataset):
    def __init__(self, count):
        self.rows, self.epoch = rows(count), 0

    def set_epoch(self, epoch):
        self.epoch = epoch

    def __iter__(self):
        return iter(random.Random(self.epoch).sample(self.rows, len(self.rows)))


def collate(batch):
    inputs = torch.stack([each["inputs"] for each in batch])
    return {"inputs": inputs, "labels": inputs.sum(1, keepdim=True)}


def collate_with_noise(batch):
    return {name: each + 0.1 * torch.rand_like(each) for name, each in collate(batch).items()}


class Collator:
    """Makes its generator when it is first called, as transformers' own collators do."""

    def __init__(self):
        self.generator = None

    def __call__(self, batch):
        self.generator = self.generator or torch.Generator().manual_seed(1)
        return {name: each + torch.rand(each.shape, generator=self.generator) for name, each in collate(batch).items()}


class Regression(nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = nn.Sequential(nn.Linear(4, 8), nn.Dropout(0.3), nn.Linear(8, 1))

    def forward(self, inputs, labels):
        outputs = self.layers(inputs)
        return {"loss": (outputs - labels).square().mean(), "logits": outputs}


class Watcher(transformers.TrainerCallback):
    def __init__(self, moments):
        self.moments = moments

    def on_step_begin(self, args, state, control, **_):
        self.moments.at(f"step {state.global_step + 1}")

    def on_prediction_step(self, args, state, control, **_):
        if state.global_step:
            self.moments.at(f"evaluation {state.global_step}")


class Counter(transformers.TrainerCallback, ExportableState):
    """Counts its events, and adds up the weights at every step, so that the last step counts beside the best."""

    def __init__(self):
        self.counts = {}

    def add(self, name, amount=1):
        self.counts[name] = self.counts.get(name, 0) + amount

    def on_step_end(self, *_, model, **__):
        self.add("weights", sum(each.double().sum().item() for each in model.parameters()))

    def on_epoch_begin(self, *_, **__):
        self.add("begun")

    def on_epoch_end(self, *_, **__):
        self.add("ended")

    def on_prediction_step(self, *_, **__):
        self.add("predictions")

    def on_save(self, *_, **__):
        self.add("saves")

    def state(self):
        return {"args": {}, "attributes": {"counts": self.counts}}


def train(setup, moments):
    """Trains a set-up. Returns, for each rank, all that a task might go on to use."""
    ctx, callback, kind = get_context(), HuggingFaceCallback(setup["name"]), setup["data"]
    transformers.set_seed(0)
    metric = "loss" if setup["evaluations"] == 1 else "first_loss"
    arguments = transformers.TrainingArguments(
        current_context().working_directory,
        per_device_train_batch_size=2,
        per_device_eval_batch_size=2,
        gradient_accumulation_steps=setup["accumulation"],
        learning_rate=0.3,
        metric_for_best_model=metric,
        remove_unused_columns=False,
        dataloader_num_workers=int(bool(setup["workers"])),
        dataloader_persistent_workers=setup["workers"] == "persistent",
        accelerator_config={"dispatch_batches": False} if kind == "sharded stream" else None,
        **(_GROUPED if kind == "grouped" else {}),
        **{name: setup[name] for name in CHOICES if name.startswith(("save_", "eval_", "restore_"))},
        **{**setup["limit"], **setup["rhythm"], **setup["logging"], **setup["scheduler"], **QUIET},
    )
    stopping = [transformers.EarlyStoppingCallback(setup["patience"])] if setup["patience"] else []
    trainer = transformers.Trainer(
        model := Regression(),
        arguments,
        data_collator={"shuffled": collate, "grouped": collate, "own generator": Collator()}.get(
            kind, collate_with_noise
        ),
        train_dataset=Stream(setup["rows"]) if "stream" in kind else rows(setup["rows"]),
        eval_dataset=rows(12) if setup["evaluations"] == 1 else {"first": rows(12), "second": rows(6)},
        callbacks=[Watcher(moments), callback, Counter(), *stopping],
    )
    output, state = trainer.train(resume_from_checkpoint=callback.resume_path), trainer.state
    logged = ("step", "loss", f"eval_{metric}", "learning_rate")
    result = {
        "weights": [each.tolist() for each in model.parameters()],
        "rate": trainer.optimizer.param_groups[0]["lr"],
        "step": output.global_step,
        "loss": output.training_loss,
        "best": [state.best_global_step, state.best_metric],
        "logs": [{name: each[name] for name in logged if name in each} for each in state.log_history],
        "counts": trainer.pop_callback(Counter).counts,
        "next random numbers": [torch.rand(()).item(), random.random()],
    }
    if ctx.world_size == 1:
        return [result]
    torch.distributed.all_gather_object(results := [None] * ctx.world_size, result)
    return results
