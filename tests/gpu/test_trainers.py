"""Each trainer's callback resumes exactly with FSDP and DeepSpeed, which need GPUs, and with DDP, which does not."""

import json
from functools import partial
from importlib.util import find_spec

import pytest
import torch
from flytekit import current_context

from flytekitplugins.distributed import get_context
from tests.gpu.jobs import on_two_gpus
from tests.integrations.mishaps import job
from tests.rigs.components import require_module
from tests.rigs.models import tiny_gpt2

PRELOAD = [each for each in ("lightning.pytorch", "transformers.trainer") if find_spec(each.partition(".")[0])]
ZERO = {"train_micro_batch_size_per_gpu": "auto", "gradient_accumulation_steps": "auto", "gradient_clipping": "auto"}


def on_cpus(name, ranks, *values):
    return pytest.param("cpu", ranks, *values, id=f"cpu-{ranks}-{name}", marks=pytest.mark.slow)


def on_gpus(name, ranks, *values):
    marks = [pytest.mark.gpu, *([on_two_gpus] if ranks == 2 else [])]
    return pytest.param("cuda", ranks, *values, id=f"cuda-{ranks}-{name}", marks=marks)


def on_one_host(function, root, ranks):
    return job(function, root, 1, nproc_per_node=ranks)


def lightning_run(device, strategy, options, cut_at, moments):
    from lightning.pytorch import strategies

    from tests.integrations.tasks.sharded import with_lightning

    assert get_context().device.type == device
    return with_lightning("run", getattr(strategies, strategy)(**options), cut_at)


@pytest.mark.skipif(torch.__version__ < (2, 6), reason="It needs torch 2.6.")
@pytest.mark.parametrize(
    ("device", "ranks", "strategy", "options"),
    [
        on_cpus("DDP", 2, "DDPStrategy", {}),
        on_gpus("DDP", 2, "DDPStrategy", {}),
        *(on_gpus("FSDP in shards", ranks, "FSDPStrategy", {"state_dict_type": "sharded"}) for ranks in (1, 2)),
        *(on_gpus("FSDP in one file", ranks, "FSDPStrategy", {"state_dict_type": "full"}) for ranks in (1, 2)),
        *(on_gpus(f"ZeRO {n}", 2, "DeepSpeedStrategy", {"stage": n}) for n in (2, 3)),
    ],
)
def test_lightning_resumes_with_its_last_and_its_best_model(device, ranks, strategy, options, tmp_path):
    for package in ("lightning", *["deepspeed"] * ("stage" in options)):
        require_module(package)

    def run(root, cut_at=None):
        return on_one_host(partial(lightning_run, device, strategy, options, cut_at), tmp_path / root, ranks)({})[0]

    with pytest.raises(Exception, match="cut short"):
        run("resumed", cut_at=5)
    assert run("resumed") == {**run("undisturbed"), "first step": 5}


def huggingface_run(device, folder, options, moments):
    import transformers

    from flytekitplugins.distributed.integrations import HuggingFaceCallback
    from tests.integrations.huggingface_setups import Watcher

    ctx, callback = get_context(), HuggingFaceCallback()
    assert ctx.device.type == device
    rows = [{"input_ids": each, "labels": each} for each in torch.arange(64).view(16, 4) % 5]
    arguments = transformers.TrainingArguments(
        current_context().working_directory,
        max_steps=6,
        per_device_train_batch_size=2,
        logging_steps=1,
        use_cpu=device == "cpu",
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


def fsdp(files):
    return {"fsdp": "full_shard", "fsdp_config": {"state_dict_type": f"{files}_STATE_DICT"}}


def zero(stage):
    return {"deepspeed": {**ZERO, "zero_optimization": {"stage": stage}}}


@pytest.mark.parametrize(
    ("device", "ranks", "options"),
    [
        *(on_cpus("DDP", ranks, {}) for ranks in (1, 2)),
        on_gpus("DDP", 2, {}),
        *(on_gpus("FSDP in shards", ranks, fsdp("SHARDED")) for ranks in (1, 2)),
        *(on_gpus("FSDP in one file", ranks, fsdp("FULL")) for ranks in (1, 2)),
        *(on_gpus(f"ZeRO {n}", 2, zero(n)) for n in (2, 3)),
    ],
)
def test_hugging_face_resumes_with_its_loss_and_its_best_model(device, ranks, options, tmp_path):
    for package in ("transformers", "accelerate", *options.keys() & {"deepspeed"}):
        require_module(package)
    run = partial(huggingface_run, device, tiny_gpt2(tmp_path / "model", ["a b c d e"]), json.dumps(options))
    with pytest.raises(Exception, match="SIGTERM"):
        on_one_host(run, tmp_path / "resumed", ranks)({"evaluation 4": "stop"})
    result, passed = on_one_host(run, tmp_path / "resumed", ranks)({})
    assert result == on_one_host(run, tmp_path / "undisturbed", ranks)({})[0]
    assert "step 5" in passed and "step 4" not in passed
