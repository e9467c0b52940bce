"""The code that runs inside the containers of a SageMaker training job."""


def main() -> None:
    """Runs ``flyte-distributed-sagemaker``, the containers' entry point, without loading botocore on import."""
    from .first_process import run_container

    run_container()
