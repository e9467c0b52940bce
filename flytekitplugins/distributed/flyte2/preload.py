"""Preloads Flyte 2's SDK in the fork server, and stops the SDK's thread so that forking is safe."""

from . import private_api

private_api.stop_background_loop()
