"""Compressed rows: the form that sparse layouts are packed from."""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
from numba.core import types

from ..frame.traversal import row_kernel
from ..jit.job import Buffer, Count, at, record
from ..jit.runtime import Runtime
from ..jit.target import Target


class Csr(NamedTuple):
    """A matrix by rows, of raw bits. Columns ascend within each row, and no value is zero."""

    n_out: Count
    n_in: Count
    offsets: Buffer  # int64, n_out + 1
    columns: Buffer  # int32
    values: Buffer


class Dense(NamedTuple):
    """A C-contiguous matrix of raw bits."""

    values: Buffer


class Strided(NamedTuple):
    """A matrix of raw bits in any order. Strides count in elements."""

    values: Buffer
    row_stride: Count
    column_stride: Count

    @classmethod
    def of(cls, matrix: np.ndarray) -> "Strided":
        return cls(matrix, *(stride // matrix.itemsize for stride in matrix.strides))


class Cursors(NamedTuple):
    """For each row, the next entry of a `Csr` to read."""

    entries: Buffer


CURSORS = record(Cursors, entries=np.int64)


def csr_record(bits: np.dtype) -> types.Type:
    return record(Csr, offsets=np.int64, columns=np.int32, values=bits)


def compress(dense: np.ndarray, row_counts: np.ndarray, runtime: Runtime) -> Csr:
    """The non-zeros of a matrix of raw bits, given how many each row has."""
    offsets = np.concatenate([[0], row_counts.cumsum(dtype=np.int64)])
    # Zeroed, so that the columns stay in range even if another thread writes to `dense` meanwhile.
    columns, values = np.zeros(offsets[-1], np.int32), np.zeros(offsets[-1], dense.dtype)
    csr = Csr(len(dense), dense.shape[1], offsets, columns, values)
    runtime.run(compress_rows, [dense.dtype], csr, Dense(np.ascontiguousarray(dense)))
    return csr


def compress_rows(_: Target, bits: np.dtype) -> Callable[[Any], None]:
    all_but_sign = bits.type(np.iinfo(bits).max >> 1)

    def visit(given: tuple, row: int) -> None:
        csr, dense = given
        source = at(dense.values, row * csr.n_in)
        entry, end = csr.offsets[row], csr.offsets[row + 1]
        for column in range(csr.n_in):
            if entry == end:
                break
            value = source[column]
            csr.values[entry], csr.columns[entry] = value, column
            entry += (value & all_but_sign) != 0  # a zero is overwritten: nothing to mispredict

    return row_kernel(visit, csr_record(bits), record(Dense, values=bits))


def unpack(csr: Csr, dense: np.ndarray, runtime: Runtime) -> None:
    """Write the values into a zeroed, C-contiguous matrix of raw bits."""
    runtime.run(unpack_rows, [dense.dtype], csr, Dense(dense))


def unpack_rows(_: Target, bits: np.dtype) -> Callable[[Any], None]:
    def visit(given: tuple, row: int) -> None:
        csr, dense = given
        target = at(dense.values, row * csr.n_in)
        for entry in range(csr.offsets[row], csr.offsets[row + 1]):
            target[csr.columns[entry]] = csr.values[entry]

    return row_kernel(visit, csr_record(bits), record(Dense, values=bits))
