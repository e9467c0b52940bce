"""LoRA on two hosts with TRL and PEFT. It needs trl and peft, and downloads distilgpt2, about 350 MB.

pyflyte run examples/lora.py finetune

A checkpoint has only the adapter and its optimizer, so it is small. A retry goes on from the last one.
"""

from pathlib import Path

import datasets
import peft
import transformers
import trl
from flytekit import current_context, task
from flytekit.types.directory import FlyteDirectory

from flytekitplugins.distributed import Distributed, get_context
from flytekitplugins.distributed.integrations import HuggingFaceCallback

TEXTS = [f"Rank {rank} runs on host {rank // 8}, where it uses GPU {rank % 8}." for rank in range(64)]


@task(task_config=Distributed(nnodes=2), retries=3)
def finetune(model_name: str = "distilbert/distilgpt2", steps: int = 10) -> FlyteDirectory:
    """Return the adapter, in a folder that ``peft.AutoPeftModelForCausalLM.from_pretrained`` reads."""
    ctx, callback = get_context(), HuggingFaceCallback()
    scratch, has_gpu = Path(current_context().working_directory), ctx.device.type != "cpu"
    transformers.set_seed(0)  # The adapter is made before the trainer sets its own seed.

    trainer = trl.SFTTrainer(
        model=transformers.AutoModelForCausalLM.from_pretrained(model_name),
        peft_config=peft.LoraConfig(r=8, lora_dropout=0.1, fan_in_fan_out=True, task_type="CAUSAL_LM"),
        args=trl.SFTConfig(
            output_dir=str(scratch / "checkpoints"),
            max_steps=steps,
            save_steps=2,
            per_device_train_batch_size=2,
            learning_rate=1e-3,
            use_cpu=not has_gpu,  # Without a GPU, the trainer joins the other ranks only if this is set.
            bf16=has_gpu,
            ddp_find_unused_parameters=False,
            logging_steps=1,
            disable_tqdm=True,
        ),
        train_dataset=datasets.Dataset.from_dict({"text": TEXTS}),
        callbacks=[callback],
    )
    trainer.train(resume_from_checkpoint=callback.resume_path)
    trainer.save_model(folder := str(scratch / "adapter"))
    return FlyteDirectory(folder)
