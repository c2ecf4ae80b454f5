"""Make CSR of a row-major bitmask and its values, without making the matrix dense."""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
from llvmlite import ir

from ..frame.traversal import row_kernel
from ..jit.control import span, when
from ..jit.instructions import constant_table, count_ones
from ..jit.job import Buffer, Count, record
from ..jit.runtime import Runtime
from ..jit.target import Target
from ..jit.tracer import I32, Value, Variable, builder, constant, tile
from .layout import Csr


class Listing(NamedTuple):
    n_out: Count
    row_bytes: Count
    offsets: Buffer  # int64, n_out + 1
    mask: Buffer  # uint8, in little bit order
    columns: Buffer  # int32


def from_mask(
    mask: np.ndarray, offsets: np.ndarray, values: np.ndarray, n_in: int, runtime: Runtime
) -> Csr:
    """`offsets` must count each row's bits."""
    columns = np.empty(len(values), np.int32)
    job = Listing(len(mask), mask.shape[1], offsets, np.ascontiguousarray(mask), columns)
    runtime.run(list_columns, [], job)
    return Csr(len(mask), n_in, offsets, columns, np.ascontiguousarray(values))


def list_columns(_: Target) -> Callable[[Any], None]:
    eight = ir.VectorType(I32, 8)

    def set_bits() -> bytearray:
        """For each byte, the places of its ones and then of its zeros."""
        is_zero = ~np.arange(256)[:, None] >> np.arange(8) & 1
        return bytearray(is_zero.argsort(1, kind="stable").astype(np.int32).tobytes())

    @tile
    def list_row(job: Listing, row: Value) -> None:
        masks, table = job.mask + row * job.row_bytes, constant_table("set_bits", set_bits).to(I32)
        entry, end = Variable(job.offsets[row]), job.offsets[row + 1]
        left = Variable(Value(constant(eight, 0)))
        for i in span(0, job.row_bytes):
            places, count = table + masks[i] * 8, count_ones(masks[i])
            with when(entry + 7 < end):  # the next byte's columns overwrite what is too much
                (job.columns + entry).write(places.read(eight) + left)
            with when(entry + 8 > end):  # the next row is another thread's
                for j in span(0, count):
                    column = builder().trunc((places[j] + i * 8).llvm, I32)
                    (job.columns + entry + j).write(Value(column))
            entry += count
            left += 8

    listing = record(Listing, offsets=np.int64, mask=np.uint8, columns=np.int32)
    return row_kernel(lambda given, row: list_row(given[0], row), listing)
