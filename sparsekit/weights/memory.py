"""Tensors' memory: check that it is there before anything follows an address, and get more."""

import ctypes
import math
from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from ..errors import OperandError
from ..host import pages, torch_private
from ..host.pages import HUGE_PAGE
from ..host.torch_private import shortcuts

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


def has_memory(tensor: Tensor) -> bool:
    """Whether a plain tensor's values can be read."""
    needed = int(tensor.storage_offset()) * tensor.itemsize + extent(tensor)
    return not tensor.is_meta and tensor.untyped_storage().nbytes() >= needed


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


def memory_format(is_channels_last: bool) -> torch.memory_format:
    return torch.channels_last if is_channels_last else torch.contiguous_format


def strides_for(shape: Sequence[int], is_channels_last: bool = False) -> tuple[int, ...]:
    """The strides that torch gives a new tensor."""
    inner_first = (1, 3, 2, 0) if is_channels_last else reversed(range(len(shape)))
    strides, step = [0] * len(shape), 1
    for dimension in inner_first:
        strides[dimension], step = step, step * max(shape[dimension], 1)
    return tuple(strides)


def rows_of(tensor: Tensor, first: int, count: int, width: int) -> Tensor:
    """Some rows of the matrix that a tensor's memory holds, as a channels-last image's does."""
    start = int(tensor.storage_offset()) + first * width
    return tensor.as_strided((count, width), (width, 1), start)


def maker(
    shape: Sequence[int], dtype: torch.dtype, is_channels_last: bool = False
) -> Callable[[], Tensor]:
    """A function that makes an empty tensor on the CPU, for a kernel to fill."""
    empty = shortcuts.allocator(shape, strides_for(shape, is_channels_last), dtype)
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
    pages.ask_for_huge_pages(tensor.data_ptr(), tensor.nbytes)
    return tensor
