"""Find, count and restore the zeros of an array of raw bits. -0.0 is a zero, and NaN is not."""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from ..frame.traversal import flat_kernel
from ..jit.job import Buffer, Count, at, record
from ..jit.runtime import Runtime
from ..jit.target import Target

RUN = 1 << 15  # elements that one thread takes at a time


class Flat(NamedTuple):
    size: Count
    values: Buffer
    other: Buffer


def count_nonzeros(values: np.ndarray, runtime: Runtime) -> int:
    counts = np.zeros(-(-values.size // RUN), np.int64)
    runtime.run(count_runs, [values.dtype], Flat(values.size, values, counts))
    return int(counts.sum())


def find_nonzeros(values: np.ndarray, runtime: Runtime) -> np.ndarray:
    """A byte for each value: one where it is not zero, and else zero."""
    mask = np.empty(values.shape, np.uint8)
    runtime.run(mark_nonzeros, [values.dtype], Flat(values.size, values, mask))
    return mask


def keep_where(values: np.ndarray, pattern: np.ndarray, runtime: Runtime) -> None:
    """Clear the values wherever a like array of bytes, or of raw bits, has a zero."""
    runtime.run(clear_zeros, [values.dtype, pattern.dtype], Flat(values.size, values, pattern))


def all_but_sign(bits: np.dtype) -> Any:
    return bits.type(np.iinfo(bits).max >> 1)


def count_runs(_: Target, bits: np.dtype) -> Callable[[Any], None]:
    kept = all_but_sign(bits)

    def count_run(flat: Flat, first: int, size: int) -> None:
        values, count = at(flat.values, first), 0
        for i in range(size):
            count += (values[i] & kept) != 0
        flat.other[first // RUN] = count

    return flat_kernel(count_run, RUN, record(Flat, values=bits, other=np.int64))


def mark_nonzeros(_: Target, bits: np.dtype) -> Callable[[Any], None]:
    kept = all_but_sign(bits)

    def mark_run(flat: Flat, first: int, size: int) -> None:
        values, mask = at(flat.values, first), at(flat.other, first)
        for i in range(size):
            mask[i] = (values[i] & kept) != 0

    return flat_kernel(mark_run, RUN, record(Flat, values=bits, other=np.uint8))


def clear_zeros(_: Target, bits: np.dtype, marks: np.dtype) -> Callable[[Any], None]:
    kept = all_but_sign(marks)

    def clear_run(flat: Flat, first: int, size: int) -> None:
        values, pattern = at(flat.values, first), at(flat.other, first)
        for i in range(size):
            values[i] *= bits.type((pattern[i] & kept) != 0)

    return flat_kernel(clear_run, RUN, record(Flat, values=bits, other=marks))
