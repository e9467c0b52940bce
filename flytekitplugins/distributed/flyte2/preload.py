"""What the fork server imports last for a task of Flyte 2. Each rank starts the SDK's thread again."""

from . import (
    private_api,
    rank,  # noqa: F401
)

private_api.stop_background_loop()
