"""The "Distributed" tab of a task's deck."""

from .live import live_deck
from .page import render

__all__ = ["live_deck", "render"]
