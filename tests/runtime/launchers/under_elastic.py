"""The same training in a task that kfpytorch starts."""

from fitting import fit
from flytekit import task
from tasks import record, record_place

from flytekitplugins.distributed import with_distributed_context
from flytekitplugins.kfpytorch import Elastic


@task(task_config=Elastic(nnodes=1, nproc_per_node=2))
@with_distributed_context
def train() -> float:
    return fit(record_place())


if __name__ == "__main__":
    from under_elastic import train as importable

    record("result", value=importable())
