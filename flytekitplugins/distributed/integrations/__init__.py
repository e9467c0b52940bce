"""Callbacks with which a trainer library reports, saves, stops and resumes through the plugin."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from .huggingface import HuggingFaceCallback
    from .lightning import LightningCallback

__all__ = ["HuggingFaceCallback", "LightningCallback"]

# Names load on first use, so that one trainer library works without the other.
_HOMES = {"HuggingFaceCallback": ".huggingface", "LightningCallback": ".lightning"}

if not TYPE_CHECKING:

    def __getattr__(name: str) -> Any:
        if name not in _HOMES:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        return getattr(import_module(_HOMES[name], __name__), name)

    def __dir__() -> list[str]:
        return list(__all__)
