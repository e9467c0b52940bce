"""What runs in a training job's containers."""


def main() -> None:
    """The command ``flyte-distributed-sagemaker``. The import is late so that other commands do not load botocore."""
    from .first_process import run_container

    run_container()
