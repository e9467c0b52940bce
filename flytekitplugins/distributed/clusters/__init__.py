"""Detects the cluster that this process runs in. Each platform's module maps the environment to a ``Placement``."""

from .broadcast import complete
from .detection import choose_role, detect, without_launcher
from .kubeflow import fit
from .shapes import local

__all__ = [
    "accelerators",
    "choose_role",
    "complete",
    "detect",
    "fit",
    "local",
    "network",
    "sagemaker_job",
    "without_launcher",
]
