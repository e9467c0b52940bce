"""Writes the failure file, whose beginning SageMaker shows as a job's ``FailureReason``."""

import sys
from collections.abc import Mapping
from pathlib import Path


def base_dir(env: Mapping[str, str]) -> Path:
    return Path(env.get("SAGEMAKER_BASE_DIR") or "/opt/ml")


def failure_path(env: Mapping[str, str]) -> Path:
    return base_dir(env) / "output" / "failure"


def write_failure(text: str, env: Mapping[str, str]) -> None:
    """Writes SageMaker's failure file, unless the user's code already has. SageMaker shows 1024 characters of it."""
    path = failure_path(env)
    try:
        if not (path.exists() and path.stat().st_size):
            path.parent.mkdir(parents=True, exist_ok=True)
            path.write_text(text, encoding="utf-8", errors="backslashreplace")
    except OSError as error:
        # A write error is only printed: a full disk may be the very failure being reported, and must not hide it.
        print(f"Could not write {path}: {error}", file=sys.stderr)
