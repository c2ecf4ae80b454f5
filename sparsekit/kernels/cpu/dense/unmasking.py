"""Spread values over the places that a row-major bitmask marks."""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
from llvmlite import ir

from ..frame.traversal import unit_kernel
from ..jit.job import Buffer, Count, record
from ..jit.target import Target
from ..jit.tracer import I8, Value, Variable, choose, constant_table, count_ones, span, tile, when
from ..simd.floats import ZERO_BYTE, shuffle_bytes

RUN = 16  # rows that one thread takes at a time


class Unmasking(NamedTuple):
    n_out: Count
    n_in: Count
    offsets: Buffer  # int64, n_out + 1: where each row's values start.
    mask: Buffer  # uint8, in little bit order, with rows padded to whole bytes
    values: Buffer
    dense: Buffer


def unmask(target: Target, bits: np.dtype) -> Callable[[Any], None]:
    size = bits.itemsize
    lanes = min(8, 16 // size)  # what one byte shuffle fills
    octets = ir.VectorType(I8, lanes * size)

    def orders() -> bytearray:
        return bytearray(
            (mask & (1 << lane) - 1).bit_count() * size + byte if mask >> lane & 1 else ZERO_BYTE
            for mask in range(1 << lanes)
            for lane in range(lanes)
            for byte in range(size)
        )

    @tile
    def spread_row(job: Unmasking, row: Value) -> None:
        masks, dense = job.mask + row * ((job.n_in + 7) >> 3), job.dense + row * job.n_in
        entry, table = Variable(job.offsets[row]), constant_table("unmasking", orders)
        # A vector of values is read whole, which the last rows have no room for.
        has_room = job.offsets[row + 1] + 7 < job.offsets[job.n_out]
        whole = choose(has_room, job.n_in & -8, 0)
        for column in span(0, whole, 8):
            byte = masks[column >> 3]
            for first in range(0, 8, lanes):
                mask = byte >> first & (1 << lanes) - 1
                order = (table + mask * octets.count).read(octets)
                spread = shuffle_bytes(target, (job.values + entry).read(octets), order)
                (dense + column + first).write(spread)
                entry += count_ones(mask)
        for column in span(whole, job.n_in):
            (dense + column).write(Value(dense.element(0)))
            with when((masks[column >> 3] >> (column & 7) & 1) > 0):
                (dense + column).write((job.values + entry).read(dense.element))
                entry += 1

    def visit(given: tuple, run: int) -> None:
        for row in range(run * RUN, min(run * RUN + RUN, given[0].n_out)):
            spread_row(given[0], row)

    kind = record(Unmasking, offsets=np.int64, mask=np.uint8, values=bits, dense=bits)
    return unit_kernel(visit, lambda given: (given[0].n_out + RUN - 1) // RUN, kind)
