"""Checks a SageMaker instance type against the list in the installed botocore."""

import difflib
import functools
import os
import re


def check_instance_type(value: object) -> None:
    if not isinstance(value, str) or not re.fullmatch(r"ml\.[a-z][a-z0-9-]*\.[a-z0-9]+", value):
        raise ValueError(f"instance_type must look like 'ml.g5.12xlarge', got {value!r}.")
    # A running task's instance type was checked at registration, and the botocore in its image may not know the type.
    if "FLYTE_INTERNAL_EXECUTION_ID" in os.environ:
        return
    if (known := _known_types()) and value not in known:
        nearest = ", ".join(difflib.get_close_matches(value, known, cutoff=0))
        raise ValueError(
            f"instance_type {value!r} is not one that SageMaker trains on. The nearest are {nearest}. "
            "If AWS has added it lately, upgrade botocore."
        )


@functools.cache
def _known_types() -> tuple[str, ...]:
    import botocore.session

    shape = botocore.session.get_session().get_service_model("sagemaker").shape_for("TrainingInstanceType")
    return tuple(shape.enum)
