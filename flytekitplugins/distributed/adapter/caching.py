"""Whether a local run may use its SDK's cache, whose key has neither the task's code nor the shape of the run."""

import os

from .. import clusters
from ..config import Distributed
from ..runtime import SHAPE_VARIABLE, make_plan
from .sources import edited_files


def is_cacheable(config: Distributed) -> bool:
    """Whether a call gives the result of the task as it was declared. Ask before the call and again after it."""
    placement = clusters.detect()
    # If a launcher has started several copies, one that found the result in its cache would leave the others waiting.
    if placement.role != "local" or os.environ.get(SHAPE_VARIABLE, "").strip() or edited_files():
        return False
    return (
        os.environ.get("FLYTE_DISTRIBUTED_SUBMIT") == "1"
        or not make_plan(config, placement, os.environ, simulate=True).resized
    )
