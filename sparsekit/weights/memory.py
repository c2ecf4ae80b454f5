"""Check that a tensor's memory is there, before anything follows its address."""

import torch
from torch import Tensor

from ..errors import OperandError
from ..host import torch_private

_PLAIN = (Tensor, torch.nn.Parameter)


def is_plain(tensor: object) -> bool:
    """Whether its data pointer and strides say all about it."""
    return (
        isinstance(tensor, Tensor)
        and type(tensor) in _PLAIN
        and tensor.layout is torch.strided
        and not tensor.is_nested
        and not torch_private.is_zero_tensor(tensor)  # autograd's zeros, which have no memory
    )


def is_row_major(tensor: Tensor) -> bool:
    """Whether a kernel can read a plain tensor without a copy."""
    return tensor.is_contiguous() and not tensor.is_neg()


def extent(tensor: Tensor) -> int:
    """The bytes from its first element to the end of its last."""
    if tensor.is_contiguous():  # as an empty tensor always is
        return tensor.nbytes
    last = sum((size - 1) * step for size, step in zip(tensor.shape, tensor.stride(), strict=True))
    return (last + 1) * tensor.itemsize


def check_memory(name: str, tensor: Tensor) -> None:
    """Refuse a tensor whose storage was freed or shrunk, as sharding and offloading do."""
    if not (size := extent(tensor)):
        return
    needed = int(tensor.storage_offset()) * tensor.itemsize + size
    if (held := tensor.untyped_storage().nbytes()) < needed:
        raise OperandError(
            f"{name} needs {needed:,} bytes, and its storage has {held:,}; it has been freed or "
            "resized, so fill it again first"
        )
