"""Aligned buffers, and the scratch space that kernels work in."""

import threading

import numpy as np
from numpy.typing import DTypeLike

from ....host import pages
from ..jit.tracer import CACHE_LINE

KEPT_SCRATCH = 64 << 20  # a calling thread keeps this much at most; more is freed after the call
WORTH_TAKING = range(128 << 10, 4 << 20)  # bytes. NumPy gives larger arrays huge pages.


class _Kept(threading.local):
    scratch: tuple[int, np.ndarray] = 0, np.empty(0, np.uint8)


_local = _Kept()


def zeros(count: int, dtype: DTypeLike) -> np.ndarray:
    """A zeroed array that starts on a cache line."""
    size = int(count) * np.dtype(dtype).itemsize
    buffer = np.zeros(size + CACHE_LINE, np.uint8)
    if size in WORTH_TAKING:
        pages.take_pages(buffer.ctypes.data, size)
    start = -buffer.ctypes.data % CACHE_LINE
    return buffer[start : start + size].view(dtype)


def scratch(size: int) -> tuple[int, np.ndarray]:
    """The address of `size` bytes for this thread's next kernel, and the array that owns them."""
    kept = _local.scratch
    if len(kept[1]) >= size:
        return kept
    buffer = zeros(size, np.uint8)
    fresh = buffer.ctypes.data, buffer
    if size <= KEPT_SCRATCH:
        _local.scratch = fresh
    return fresh
