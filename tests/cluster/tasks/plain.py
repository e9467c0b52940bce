"""Tasks that do not use the plugin, to check the rig itself."""

from flytekit import task
from flytekit.exceptions.user import FlyteRecoverableException


@task
def double(number: int) -> int:
    if number < 0:
        raise FlyteRecoverableException("try again")
    return 2 * number
