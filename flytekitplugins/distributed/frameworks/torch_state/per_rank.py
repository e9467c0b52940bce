"""The state that each rank has for itself: its objects, such as a data loader or a scheduler, and its generators."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
from torch.utils.data import DataLoader, DistributedSampler

from ..content import content_hash
from ..torch_random import random_state, set_random_state


def write(objects: Mapping[str, Any], file: Path) -> dict[str, str]:
    """Returns a hash of the state of each object that would mean the same at another world size."""
    states = {
        name: each.get_state() if isinstance(each, torch.Generator) else each.state_dict()
        for name, each in objects.items()
    }
    epochs = {name: sampler.epoch for name, each in objects.items() if (sampler := _sampler_of(each)) is not None}
    # The generators come last, because a loader draws from them when it is first asked for its state.
    with file.open("wb") as output:
        torch.save({"objects": states, "sampler_epochs": epochs, "random": random_state()}, output)
    # A loader counts batches of this rank's share of the data, and the shares change with the world size.
    return {name: content_hash(state) for name, state in states.items() if not isinstance(objects[name], DataLoader)}


def read(objects: Mapping[str, Any], file: Path, *, with_random: bool) -> None:
    def to_own_device(storage: Any, location: str) -> Any:
        return storage.cuda() if location.startswith("cuda") and torch.cuda.is_available() else storage

    saved = torch.load(file, map_location=to_own_device, weights_only=False)
    for name, each in objects.items():
        if (sampler := _sampler_of(each)) is not None and name in saved["sampler_epochs"]:
            sampler.set_epoch(saved["sampler_epochs"][name])
        (each.set_state if isinstance(each, torch.Generator) else each.load_state_dict)(saved["objects"][name])
        if isinstance(each, DataLoader):
            # This makes the loader's iterator, which draws a seed. If that were left to the training loop, every random
            # number after it would differ from those of a run that was never interrupted.
            each.state_dict()  # type: ignore[attr-defined]
    if with_random:
        set_random_state(saved["random"])


def _sampler_of(value: object) -> "DistributedSampler[Any] | None":
    """A loader's state leaves out the epoch by which its sampler shuffles."""
    if not isinstance(value, DataLoader):
        return None
    samplers = (value.sampler, getattr(value.batch_sampler, "sampler", None))
    return next((each for each in samplers if isinstance(each, DistributedSampler)), None)
