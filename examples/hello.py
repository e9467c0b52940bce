"""Every rank says where it is.

pyflyte run examples/hello.py hello
"""

from flytekit import task

from flytekitplugins.distributed import Distributed, get_context


@task(task_config=Distributed(nnodes=2, nproc_per_node=2, output_rank="all"))
def hello() -> list[int]:
    ctx = get_context()
    print(ctx.describe())
    return [ctx.rank]
