"""Hashes values that may hold CPU or GPU tensors, so that ranks can compare them without sending them."""

import os
import sys
from types import SimpleNamespace
from typing import TYPE_CHECKING, Any

import cloudpickle
import xxhash

if TYPE_CHECKING:
    import torch

#: The row length, in 8-byte words, for condensing a tensor. It is prime, so that it does not align with the tensor's
#: rows.
_ROW_LENGTH = 8191


def content_hash(value: object) -> str:
    """Returns a hash that is equal for equal values on any host. A value that cannot be pickled gets a random one."""
    digest = xxhash.xxh3_128()
    try:
        pickler = _ContentPickler(SimpleNamespace(write=digest.update))
        pickler.fast = True  # Fast mode turns off pickle's memo, which would make the bytes depend on object identity.
        pickler.dump(value)
    except Exception:
        return unique_hash()
    return digest.hexdigest()


def unique_hash() -> str:
    """Returns a random hash, for a value that cannot be read and so must not compare equal to any other."""
    return f"unreadable-{os.urandom(8).hex()}"


def tensor_hash(tensor: "torch.Tensor") -> str:
    """Hashes the bits of a dense tensor. A GPU tensor is first condensed on the GPU, to avoid copying it all."""
    data = tensor.detach().resolve_conj().resolve_neg().reshape(-1)
    if data.stride(0) != 1:
        data = data.new_empty(data.shape).copy_(data)
    data = data.view(sys.modules["torch"].uint8)
    digest = xxhash.xxh3_128_hexdigest((data if data.is_cpu else condense(data).cpu()).numpy().data)
    return f"{tensor.dtype} {list(tensor.shape)} {digest}"


def condense(data: "torch.Tensor") -> "torch.Tensor":
    """Shrinks a byte tensor for hashing: views it as an int64 matrix, and returns the row and column sums.

    Bytes that fill no whole row are appended. The sums are of integers, so no change is rounded away. A single sum of
    everything would miss values that have swapped places.
    """
    import torch

    whole = len(data) - len(data) % (8 * _ROW_LENGTH)
    if not whole:
        return data
    aligned = data[:whole].clone() if data.storage_offset() % 8 else data[:whole]
    rows = aligned.view(torch.int64).view(-1, _ROW_LENGTH)
    return torch.cat([rows.sum(0).view(torch.uint8), rows.sum(1).view(torch.uint8), data[whole:]])


class _ContentPickler(cloudpickle.Pickler):  # type: ignore[misc]
    """A pickler whose output is equal for equal values: it ignores a tensor's address and the order of a set."""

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
        # A tensor that is not strided, such as a sparse one, is pickled as the dense tensors that it is made of.
        return tensor_hash(value) if value.layout is torch.strided else None
