"""Memory for the kernels' large results, which is used again once nothing else holds it.

glibc hands such blocks back to the system as they are freed, and each page of the next one then
costs a fault. Its settings are the whole process's, so they are left alone.
"""

import math
from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from ..host import pages
from ..host.concurrency import Lock
from ..host.torch_private import shortcuts
from . import memory

SMALLEST, MOST_KEPT = 1 << 20, 128 << 20  # bytes: of one result, and of all

_lock, _releaser = Lock(), pages.Releaser()
_kept: list[Tensor] = []  # the most recently used last


def maker(
    shape: Sequence[int], dtype: torch.dtype, is_channels_last: bool = False
) -> Callable[[], Tensor]:
    """Like `memory.maker`. It is called as a kernel is bound for a new shape."""
    size = math.prod(shape) * dtype.itemsize
    if size >= SMALLEST:
        # Binding leaves small blocks among the large ones, whose holes glibc can then neither fill
        # nor return. One long prompt would leave a gigabyte of them.
        _releaser.count(size)
    return _maker(shape, dtype, is_channels_last)


def result(shape: Sequence[int], dtype: torch.dtype) -> Tensor:
    """One empty tensor, for a kernel that is not bound to a shape."""
    return _maker(shape, dtype, False)()


def _maker(
    shape: Sequence[int], dtype: torch.dtype, is_channels_last: bool
) -> Callable[[], Tensor]:
    size = math.prod(shape) * dtype.itemsize
    if not SMALLEST <= size <= MOST_KEPT // 2 or not shortcuts.works("alias counts"):
        return memory.maker(shape, dtype, is_channels_last)
    strides = memory.strides_for(shape, is_channels_last)

    def make() -> Tensor:
        with _lock.current:
            storage = _free_block(size).untyped_storage()
            return torch.empty(0, dtype=dtype, device="cpu").set_(storage, 0, shape, strides)

    return make


def _free_block(size: int) -> Tensor:
    for number in reversed(range(len(_kept))):
        if len(_kept[number]) == size and not shortcuts.has_aliases(_kept[number]):
            block = _kept.pop(number)
            # Its last holder may have resized it, or handed it to NumPy or to another process.
            storage = block.untyped_storage()
            if storage.nbytes() == size and storage.resizable() and not storage.is_shared():
                _kept.append(block)
                return block
    while sum(map(len, _kept)) + size > MOST_KEPT:
        del _kept[0]
    _kept.append(block := memory.fresh((size,), torch.uint8))
    return block
