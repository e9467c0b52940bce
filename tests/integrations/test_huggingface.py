import re
import shutil
from pathlib import Path

import pytest
import torch
import transformers
from flytekit import current_context, task
from torch import nn

from flytekitplugins.distributed import Distributed, Keep, get_context
from flytekitplugins.distributed.integrations import HuggingFaceCallback
from tests.integrations.mishaps import befall, run_through

pytestmark = pytest.mark.slow

#: What a run stored that was stopped at step 10. It stands for users' checkpoints, so it is never made again.
FORMAT_1 = Path(__file__).with_name("huggingface-format-1")
#: By the step of each evaluation. The best is early, so that only a disk that is gone has its folder.
ERRORS = {3: 2.0, 6: 1.0, 9: 3.0, 12: 4.0, 15: 5.0}


class Regression(nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = nn.Sequential(nn.Linear(4, 8), nn.Dropout(0.3), nn.Linear(8, 1))

    def forward(self, inputs, labels):
        outputs = self.layers(inputs)
        return {"loss": (outputs - labels).square().mean(), "logits": outputs}


class Watcher(transformers.TrainerCallback):
    def __init__(self, mishaps, model):
        self.mishaps, self.model, self.last = dict(mishaps), model, None

    def on_step_begin(self, args, state, control, **_):
        befall(self.mishaps, f"step {state.global_step + 1}")

    def on_prediction_step(self, args, state, control, **_):
        befall(self.mishaps, moment := f"validation {state.global_step}")
        self.mishaps.pop(moment, None)

    def on_evaluate(self, args, state, control, **_):
        self.last = weights_of(self.model)


def weights_of(model):
    return [each.tolist() for each in model.parameters()]


def trainer_task(root):
    keep = Keep(last=1, best="eval_error", mode="max")

    @task(
        task_config=Distributed(
            nnodes=2, inputs_may_change=True, checkpoint_dir=root, keep_checkpoints=keep, max_restarts=1
        )
    )
    def train(mishaps: dict[str, str]) -> str:
        torch.manual_seed(0)
        model, callback = Regression(), HuggingFaceCallback()
        data = [{"inputs": each, "labels": each.sum(0, keepdim=True)} for each in torch.randn(16, 4)]
        arguments = transformers.TrainingArguments(
            current_context().working_directory,
            max_steps=15,
            per_device_train_batch_size=2,
            per_device_eval_batch_size=2,
            learning_rate=0.01,
            eval_strategy="steps",
            eval_steps=3,
            save_steps=3,
            save_total_limit=1,
            load_best_model_at_end=True,
            metric_for_best_model="error",
            greater_is_better=False,
            use_cpu=True,
            disable_tqdm=True,
        )
        trainer = transformers.Trainer(
            model,
            arguments,
            train_dataset=data,
            eval_dataset=data,
            compute_metrics=lambda _: {"error": ERRORS[trainer.state.global_step]},
            callbacks=[watcher := Watcher(mishaps, model), callback],
        )
        trainer.train(resume_from_checkpoint=callback.resume_path)
        assert trainer.state.best_global_step == 6 and weights_of(model) != watcher.last
        assert get_context().load_checkpoint("best").metrics["eval_error"] == 5
        return str([watcher.last, weights_of(model)])

    return train


def test_a_crash_and_stops_in_training_and_in_validation_change_no_bit_of_the_last_or_the_best_model(tmp_path, capsys):
    undisturbed = trainer_task(tmp_path / "a")(mishaps={})
    attempts = [{"step 5": "crash", "step 10": "stop"}, {"validation 12": "stop"}, {"validation 15": "stop"}]
    capsys.readouterr()
    assert run_through(trainer_task(tmp_path / "b"), attempts) == undisturbed
    found = set(re.findall(r"Found the checkpoint of step (\d+)", capsys.readouterr().err))
    assert found >= {"3", "10", "12", "15"}


def test_format_1_resumes_and_brings_back_the_best_model(tmp_path, capsys):
    trainer_task(shutil.copytree(FORMAT_1, tmp_path / "checkpoints"))(mishaps={})
    assert re.findall(r"Found the checkpoint of step (\d+)", capsys.readouterr().err)[0] == "10"
