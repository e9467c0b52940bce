"""Every rank says where it is.

pyflyte run examples/hello.py hello
"""

from flytekit import current_context, task

from flytekitplugins.distributed import Distributed


@task(task_config=Distributed(nnodes=2, nproc_per_node=2, output_rank="all"))
def hello() -> list[int]:
    ctx = current_context().distributed_training_context
    print(ctx.describe())
    return [ctx.rank]
