"""A hash of a value's content, by which ranks compare values that may hold tensors on different devices."""

import hashlib
import os
import sys
from types import SimpleNamespace
from typing import Any

import cloudpickle


def content_hash(value: object) -> str:
    digest = hashlib.sha256()
    try:
        pickler = _ContentPickler(SimpleNamespace(write=digest.update))
        pickler.fast = True  # Otherwise the bytes depend on which equal parts are one object.
        pickler.dump(value)
    except Exception:
        return unique_hash()
    return digest.hexdigest()


def unique_hash() -> str:
    """For a value that cannot be read, and so is not known to equal any other."""
    return f"unreadable-{os.urandom(8).hex()}"


class _ContentPickler(cloudpickle.Pickler):  # type: ignore[misc]
    """Pickles a value in a rank, for comparing. A tensor is given by its bytes, without its device and its address."""

    def reducer_override(self, value: object) -> Any:
        if "torch.nn" not in sys.modules or not isinstance(value, (torch := sys.modules["torch"]).Tensor):
            return super().reducer_override(value)
        data = value.detach().cpu().contiguous().reshape(-1).view(torch.uint8).numpy()
        return str, (f"{value.dtype} {value.shape} {hashlib.sha256(data).hexdigest()}",)
