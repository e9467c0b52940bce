"""For unit tests of code that uses the distributed context."""

import os

from .clusters.sagemaker_job import TESTING

__all__ = ["setup_envars_for_testing"]


def setup_envars_for_testing() -> None:
    """Make this process look like the first of two SageMaker hosts, ``host1`` and ``host2``.

    A ``Distributed`` task called afterwards runs once, in this process, with that context. The variables stay set:
    call this inside ``unittest.mock.patch.dict(os.environ)`` to have them removed.
    """
    os.environ.update(SM_CURRENT_HOST="host1", SM_HOSTS='["host1", "host2"]', SM_NETWORK_INTERFACE_NAME="nw")
    os.environ[TESTING] = "1"
