"""The digits workflow, with its training on two SageMaker spot instances.

pyflyte run examples/sagemaker_digits.py digits_on_sagemaker

That simulates the job on this machine. docs/sagemaker.md shows how to submit it.
"""

from flytekit import FlyteFile, task, workflow

from flytekitplugins.distributed import Distributed, SageMaker

if __package__:  # Loaded as part of a package, as by `pyflyte --pkgs examples package`.
    from . import digits
else:
    import digits

target = SageMaker(
    instance_type="ml.m5.xlarge",
    role_arn="arn:aws:iam::111122223333:role/flyte-training",  # Put your own role here.
    spot=True,
    max_run=3600,
)


@task(task_config=Distributed(nnodes=2, nproc_per_node=2, target=target))
def train(data: digits.Digits, epochs: int) -> FlyteFile:
    return digits.train.task_function(data, epochs)


@workflow
def digits_on_sagemaker(epochs: int = 8) -> float:
    data = digits.prepare()
    return digits.evaluate(data=data, weights=train(data=data, epochs=epochs))
