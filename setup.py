from pathlib import Path

from setuptools import find_namespace_packages, setup

setup(
    name="flytekitplugins-distributed",
    version="0.2.0",
    description="Distributed training for Flyte tasks: on a laptop, Kubernetes, SageMaker, MPI or Slurm",
    long_description=Path(__file__).with_name("README.md").read_text(encoding="utf-8"),
    long_description_content_type="text/markdown",
    license="Apache-2.0",
    packages=find_namespace_packages(include=["flytekitplugins", "flytekitplugins.distributed*"]),
    # With this an editable install is a plain path, which editors and type checkers follow. An import hook is not.
    package_dir={"": "."},
    package_data={"": ["py.typed", "*.css", "*.jinja"]},
    python_requires=">=3.10,<3.13",
    install_requires=[
        "flytekit>=1.16.31,<1.17",
        "botocore",
        "cloudpickle",
        "flyteidl",
        "fsspec",
        "jinja2>=3",
        "kubernetes",
        "msgspec>=0.19",
        "obstore>=0.11.1,<0.13",
        "protobuf",
        "psutil",
        "retry>=0.9.2",
        "rich",
        "rich_click",
        "tblib>=3",
        "tenacity>=9.1",
        "wrapt",
        "xxhash>=3",
    ],
    extras_require={
        "torch": ["torch>=2.4"],
        "tensorflow": ["tensorflow>=2.16", "tf-keras>=2.16"],
        "flyte2": ["flyte>=2.12.1,<2.13"],
        "jax": ["jax>=0.5.1"],
        "lightning": ["lightning>=2.5,<2.7", "torchmetrics>=1.4"],
        "transformers": ["transformers>=4.50,<5.28", "accelerate>=1.1"],
        "mpi": ["mpi4py>=4"],
        "sagemaker": ["sagemaker-core>=2.27", "boto3", "flytekit[connector]"],
    },
    entry_points={
        "console_scripts": [
            "flyte-distributed = flytekitplugins.distributed.cli:main",
            "flyte-distributed-sagemaker = flytekitplugins.distributed.targets.sagemaker.container:main",
        ],
        "flytekit.plugins": ["distributed-sagemaker = flytekitplugins.distributed.targets.sagemaker.connector"],
    },
    classifiers=[
        "Intended Audience :: Science/Research",
        "Operating System :: POSIX",
        "Programming Language :: Python :: 3.10",
        "Programming Language :: Python :: 3.11",
        "Programming Language :: Python :: 3.12",
        "Topic :: Scientific/Engineering :: Artificial Intelligence",
        "Typing :: Typed",
    ],
)
