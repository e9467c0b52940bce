"""FSDP and DeepSpeed under the two trainers, which refuse to run them on CPUs. The cases with DDP run anywhere."""

import json
from functools import partial

import pytest
import torch
from flytekit import current_context

from flytekitplugins.distributed import get_context
from flytekitplugins.distributed.integrations import HuggingFaceCallback
from tests.integrations.mishaps import job
from tests.rigs.models import tiny_gpt2

PRELOAD = ["lightning.pytorch", "transformers.trainer", "deepspeed"]
ON_GPUS = partial(pytest.param, marks=pytest.mark.gpu)
ZERO = {"train_micro_batch_size_per_gpu": "auto", "gradient_accumulation_steps": "auto", "gradient_clipping": "auto"}

pytestmark = pytest.mark.slow


def on_one_host(function, root):
    return job(function, root, 1, nproc_per_node=min(torch.cuda.device_count(), 2) or 2)


def lightning_run(strategy, options, cut_at, moments):
    from lightning.pytorch import strategies

    from tests.integrations.tasks.sharded import with_lightning

    return with_lightning("run", getattr(strategies, strategy)(**options), cut_at)


@pytest.mark.parametrize(
    ("strategy", "options"),
    [
        ("DDPStrategy", {}),
        ON_GPUS("FSDPStrategy", {"state_dict_type": "sharded"}),
        ON_GPUS("FSDPStrategy", {"state_dict_type": "full"}),
        ON_GPUS("DeepSpeedStrategy", {"stage": 2}),
        ON_GPUS("DeepSpeedStrategy", {"stage": 3}),
    ],
    ids=str,
)
def test_lightning_resumes_with_its_last_and_its_best_model(strategy, options, tmp_path):
    def run(root, cut_at=None):
        return on_one_host(partial(lightning_run, strategy, options, cut_at), tmp_path / root)({})[0]

    with pytest.raises(Exception, match="cut short"):
        run("resumed", cut_at=5)
    assert run("resumed") == {**run("undisturbed"), "first step": 5}


def huggingface_run(folder, options, moments):
    import transformers

    from tests.integrations.huggingface_setups import Watcher

    ctx, callback = get_context(), HuggingFaceCallback()
    rows = [{"input_ids": each, "labels": each} for each in torch.arange(64).view(16, 4) % 5]
    arguments = transformers.TrainingArguments(
        current_context().working_directory,
        max_steps=6,
        per_device_train_batch_size=2,
        logging_steps=1,
        use_cpu=ctx.device.type == "cpu",
        eval_strategy="steps",
        eval_steps=2,
        save_steps=2,
        load_best_model_at_end=True,
        metric_for_best_model="loss",
        greater_is_better=True,
        report_to="none",
        disable_tqdm=True,
        **json.loads(options),
    )
    model = transformers.AutoModelForCausalLM.from_pretrained(folder)
    trainer = transformers.Trainer(
        model, arguments, train_dataset=rows, eval_dataset=rows, callbacks=[callback, Watcher(moments)]
    )
    return trainer.train(callback.resume_path).training_loss, trainer.evaluate()["eval_loss"]


@pytest.mark.parametrize(
    "options",
    [
        {},
        ON_GPUS({"fsdp": "full_shard", "fsdp_config": {"state_dict_type": "SHARDED_STATE_DICT"}}),
        ON_GPUS({"fsdp": "full_shard", "fsdp_config": {"state_dict_type": "FULL_STATE_DICT"}}),
        ON_GPUS({"deepspeed": {**ZERO, "zero_optimization": {"stage": 2}}}),
        ON_GPUS({"deepspeed": {**ZERO, "zero_optimization": {"stage": 3}}}),
    ],
    ids=["DDP", "FSDP in shards", "FSDP in one file", "ZeRO 2", "ZeRO 3"],
)
def test_hugging_face_resumes_with_its_loss_and_its_best_model(options, tmp_path):
    run = partial(huggingface_run, tiny_gpt2(tmp_path / "model", ["a b c d e"]), json.dumps(options))
    with pytest.raises(Exception, match="SIGTERM"):
        on_one_host(run, tmp_path / "resumed")({"evaluation 4": "stop"})
    result, passed = on_one_host(run, tmp_path / "resumed")({})
    assert result == on_one_host(run, tmp_path / "undisturbed")({})[0] and passed[0] == "step 5"
