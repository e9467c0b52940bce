"""Checkpoints of all ranks, on a store that is the only thing the hosts share."""

from .locations import Locations
from .ranks import Checkpoints

__all__ = ["Checkpoints", "Locations"]
