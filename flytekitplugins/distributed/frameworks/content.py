"""Hashes by which ranks compare values that may hold tensors, wherever those tensors are."""

import os
import sys
from types import SimpleNamespace
from typing import TYPE_CHECKING, Any

import cloudpickle
import xxhash

if TYPE_CHECKING:
    import torch

#: In words of eight bytes. It is a prime, so that a tensor's own rows do not line up with these.
_ROW_LENGTH = 8191


def content_hash(value: object) -> str:
    """Returns a text that is equal for equal values on any host."""
    digest = xxhash.xxh3_128()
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


def tensor_hash(tensor: "torch.Tensor") -> str:
    """Hashes the bits of a dense tensor. One on a GPU is condensed there first, so that it need not be copied."""
    data = tensor.detach().resolve_conj().resolve_neg().reshape(-1)
    if data.stride(0) != 1:
        data = data.new_empty(data.shape).copy_(data)
    data = data.view(sys.modules["torch"].uint8)
    digest = xxhash.xxh3_128_hexdigest((data if data.is_cpu else condense(data).cpu()).numpy().data)
    return f"{tensor.dtype} {list(tensor.shape)} {digest}"


def condense(data: "torch.Tensor") -> "torch.Tensor":
    """Returns the sums of the rows and of the columns of ``data``'s bytes, and the bytes that fill no whole row.

    The sums are of integers, so no change is rounded away. One sum of everything would miss values that have swapped
    places.
    """
    import torch

    whole = len(data) - len(data) % (8 * _ROW_LENGTH)
    if not whole:
        return data
    aligned = data[:whole].clone() if data.storage_offset() % 8 else data[:whole]
    rows = aligned.view(torch.int64).view(-1, _ROW_LENGTH)
    return torch.cat([rows.sum(0).view(torch.uint8), rows.sum(1).view(torch.uint8), data[whole:]])


class _ContentPickler(cloudpickle.Pickler):  # type: ignore[misc]
    """Leaves out what differs between equal values: a tensor's address, and the order of a set."""

    def persistent_id(self, value: Any) -> object:
        if type(value) in (set, frozenset):
            return ["set", *sorted(map(content_hash, value))]
        if "torch.nn" not in sys.modules or type(value) not in (
            (torch := sys.modules["torch"]).Tensor,
            torch.nn.Parameter,
        ):
            return None
        if value.is_quantized:
            return ["quantized", value.int_repr(), value.dequantize()]
        # Any other tensor, such as a sparse one, is pickled as the dense tensors of which it is made.
        return tensor_hash(value) if value.layout is torch.strided else None
