"""Callbacks that give Lightning's and Hugging Face's trainers the plugin's metrics, checkpoints and graceful stops."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from .huggingface import HuggingFaceCallback
    from .lightning import LightningCallback

__all__ = ["HuggingFaceCallback", "LightningCallback"]

# The callbacks are imported on first use, so that either trainer library works without the other installed.
_HOMES = {"HuggingFaceCallback": ".huggingface", "LightningCallback": ".lightning"}

if not TYPE_CHECKING:

    def __getattr__(name: str) -> Any:
        if name not in _HOMES:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        return getattr(import_module(_HOMES[name], __name__), name)

    def __dir__() -> list[str]:
        return list(__all__)
