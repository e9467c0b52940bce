"""What users of other launchers have had to set up by hand, or in the right order."""

import json
import socket
import sys

import pytest
import torch
from flytekit import task

from flytekitplugins.distributed import Distributed, DistributedError
from tests.rigs.components import require_module, require_program

pytestmark = pytest.mark.usefixtures("short_exits")


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return listener.getsockname()[1]


def records(folder):
    return [json.loads(path.read_text()) for path in sorted(folder.glob("rank-*.json"))]


def test_tensorflow_with_a_strategy_built_at_import_a_proxy_and_a_save_on_every_rank(
    pyflyte_run, silent_proxy, tmp_path
):
    require_module("tf_keras")
    pyflyte_run(
        """
        import json, os
        from pathlib import Path
        import tensorflow as tf
        from flytekit import current_context, task
        from flytekitplugins.distributed import Distributed

        strategy = tf.distribute.MultiWorkerMirroredStrategy()

        @task(task_config=Distributed(nnodes=2, framework="tensorflow"))
        def train(folder: str) -> None:
            ctx = current_context().distributed_training_context
            total = strategy.reduce("SUM", strategy.run(lambda: tf.constant(ctx.rank + 1.0)), axis=None)
            with strategy.scope():
                model = tf.keras.Sequential([tf.keras.layers.Dense(2, input_shape=(2,))])
            saved = Path(current_context().working_directory, "model")
            model.save(saved)
            Path(folder, f"rank-{ctx.rank}.json").write_text(json.dumps({
                "total": float(total),
                "chief": [ctx.is_main, strategy.extended.should_checkpoint],
                "path": str(saved),
                "saved": (saved / "variables" / "variables.index").exists(),
                "proxy": os.environ["https_proxy"],
            }))
        """,
        *("train", "--folder", tmp_path),
        env=silent_proxy,
    )
    chief, worker = records(tmp_path)
    assert chief["total"] == worker["total"] == 3
    assert (chief["chief"], worker["chief"]) == ([True, True], [False, False])
    assert chief["saved"]
    assert chief["path"] != worker["path"]
    assert chief["proxy"] == silent_proxy["https_proxy"]


def test_jax_with_an_array_made_at_import_and_a_proxy(pyflyte_run, silent_proxy):
    require_module("jax")
    output = pyflyte_run(
        """
        import jax
        from flytekit import task
        from flytekitplugins.distributed import Distributed
        from jax.experimental.multihost_utils import process_allgather

        TEN = jax.numpy.ones(10).sum()

        @task(task_config=Distributed(nnodes=2, framework="jax"))
        def train() -> str:
            return f"gathered {process_allgather(TEN + jax.process_index()).tolist()}"
        """,
        "train",
        env=silent_proxy,
    )
    assert "gathered [10.0, 11.0]" in output


@pytest.mark.parametrize(
    ("framework", "at_import"),
    [("tensorflow", "tensorflow.distribute.MultiWorkerMirroredStrategy()"), ("jax", "jax.numpy.ones(1)")],
)
def test_under_another_launcher_work_at_import_is_too_late_and_the_error_says_so(pyflyte_run, framework, at_import):
    require_module(framework)
    output = pyflyte_run(
        f"""
        import os
        from flytekit import task
        from flytekitplugins.distributed import Distributed

        if os.environ["OMPI_COMM_WORLD_RANK"] == "1":  # One is enough, and the import takes seconds.
            import {framework}
            {at_import}

        @task(task_config=Distributed(nnodes=2, framework={framework!r}))
        def train() -> None:
            if os.environ["OMPI_COMM_WORLD_RANK"] == "1":
                print("trained", "alone")
        """,
        "train",
        launcher=[require_program("mpirun"), "--allow-run-as-root", "--oversubscribe", "--bind-to", "none", "-n", "2"],
        env={"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(free_port())},
        code=None,
    )
    assert "into the task's function" in " ".join(output.split()), output
    assert "trained alone" not in output


@task(task_config=Distributed(nnodes=2, nproc_per_node=2))
def with_accelerate() -> str:
    from accelerate import Accelerator

    accelerator = Accelerator(cpu=True)
    model = accelerator.prepare(torch.nn.Linear(1, 1, bias=False))
    accelerator.backward(model(torch.tensor([float(accelerator.process_index)])).sum())
    places = accelerator.gather(torch.tensor([[accelerator.process_index, accelerator.local_process_index]]))
    return f"gradient {next(model.parameters()).grad.item()} from {places.tolist()}"


@pytest.mark.slow
def test_accelerate_works_unchanged():
    require_module("accelerate")
    assert with_accelerate() == "gradient 1.5 from [[0, 0], [1, 1], [2, 0], [3, 1]]"


@pytest.mark.parametrize(("framework", "module"), [("tensorflow", "tensorflow"), ("jax", "jax"), ("mpi", "mpi4py")])
def test_a_missing_framework_gives_the_install_command(monkeypatch, framework, module):
    @task(task_config=Distributed(nnodes=2, framework=framework))
    def train() -> None:
        __import__(module)

    monkeypatch.setitem(sys.modules, module, None)
    with pytest.raises(DistributedError, match=rf"pip install .*\[{framework}\]"):
        train()
