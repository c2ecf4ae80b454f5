"""Tensors' memory: check that it is there before anything follows an address, and get more."""

import ctypes
import math
import mmap
import sys
from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from ..errors import OperandError
from ..host import machine, torch_private

HUGE_PAGE = 2 << 20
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


def maker(shape: Sequence[int], dtype: torch.dtype) -> Callable[[], Tensor]:
    """A function that makes an empty tensor on the CPU, for a kernel to fill."""
    empty = torch_private.allocator(shape, dtype)
    if math.prod(shape) * dtype.itemsize < 2 * HUGE_PAGE:
        return empty
    return lambda: _with_huge_pages(empty())


def fresh(shape: Sequence[int], dtype: torch.dtype) -> Tensor:
    return maker(shape, dtype)()


def zeroed(shape: Sequence[int], dtype: torch.dtype) -> Tensor:
    tensor = _with_huge_pages(torch.empty(tuple(shape), dtype=dtype, device="cpu"))
    if tensor.nbytes >= HUGE_PAGE:
        return tensor.zero_()
    ctypes.memset(tensor.data_ptr(), 0, tensor.nbytes)  # on one thread
    return tensor


def _with_huge_pages(tensor: Tensor) -> Tensor:
    """Ask Linux for 2 MB pages, so that filling a new tensor does not fault at every 4 KB."""
    if sys.platform == "linux":
        start = -(-tensor.data_ptr() // HUGE_PAGE) * HUGE_PAGE
        size = (tensor.data_ptr() + tensor.nbytes - start) // HUGE_PAGE * HUGE_PAGE
        machine.advise(start, size, mmap.MADV_HUGEPAGE)
    return tensor
