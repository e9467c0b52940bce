"""A few steps of fine-tuning on two hosts with Hugging Face's Trainer. It downloads distilgpt2, about 350 MB.

pyflyte run examples/finetune_gpt2.py finetune

With the callback, a restart or a retry goes on from the last save, or from the step at which the job was stopped.
"""

from pathlib import Path

import transformers
from flytekit import current_context, task
from flytekit.types.directory import FlyteDirectory

from flytekitplugins.distributed import Distributed, get_context
from flytekitplugins.distributed.integrations import HuggingFaceCallback

TEXTS = [f"Rank {rank} runs on host {rank // 8}, where it uses GPU {rank % 8}." for rank in range(64)]


# A checkpoint has 1 GB, and after a stop signal it has to be stored within grace_period.
@task(task_config=Distributed(nnodes=2, max_restarts=1, grace_period=120), retries=3)
def finetune(model_name: str = "distilbert/distilgpt2", steps: int = 5) -> FlyteDirectory:
    """Return the model and its tokenizer, in a folder that ``from_pretrained`` reads."""
    ctx, callback = get_context(), HuggingFaceCallback()
    scratch = Path(current_context().working_directory)
    tokenizer = transformers.AutoTokenizer.from_pretrained(model_name)
    tokenizer.pad_token = tokenizer.eos_token
    model = transformers.AutoModelForCausalLM.from_pretrained(model_name)

    trainer = transformers.Trainer(
        model=model,
        args=transformers.TrainingArguments(
            output_dir=str(scratch / "checkpoints"),
            max_steps=steps,
            per_device_train_batch_size=2,
            use_cpu=ctx.device.type == "cpu",  # Without a GPU, Trainer joins the other ranks only if this is set.
            ddp_find_unused_parameters=False,
            logging_steps=1,
            save_steps=100,
            disable_tqdm=True,
        ),
        train_dataset=[tokenizer(text) for text in TEXTS],
        data_collator=transformers.DataCollatorForLanguageModeling(tokenizer, mlm=False),
        processing_class=tokenizer,
        callbacks=[callback],
    )
    trainer.train(resume_from_checkpoint=callback.resume_path)
    trainer.save_model(folder := str(scratch / "model"))

    checksum = sum(weights.double().abs().sum().item() for weights in model.parameters())
    print(f"one of {trainer.args.world_size} replicas, weights {checksum:.4f}")
    return FlyteDirectory(folder)
