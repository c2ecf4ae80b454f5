"""A CSR or CSC matrix times a row-major matrix of any width.

A row of b is a few vectors as it lies, so nothing is transposed. A *strip* of columns is as wide as
the registers allow. Its last vector overlaps the one before, so no row is read past its end.
"""

from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import numpy as np

from ..jit.simd import Simd
from ..jit.target import Precision, Target
from ..jit.tracer import Value, Variable, cases, least, span, when
from .frame import Call, Lines, Piece, compressed_kernel, end_of_row

AHEAD = 16  # entries, by which b's rows are prefetched


class Strip(NamedTuple):
    left: Value | int  # its first column
    places: list[Value | int]  # where each vector starts, from there
    lanes: int


def widest_strip(target: Target) -> int:
    """In vectors."""
    return min(target.registers - 3, 16)


def _strips(simd: Simd, columns: Value) -> Iterator[Strip]:
    """Emit the body for each shape of strip, and run it on the strips that cover `columns`."""
    lanes, widest = simd.lanes, widest_strip(simd.target)
    for narrow in (1 << power for power in range(lanes.bit_length() - 1)):
        with when((columns > narrow - 1) & (columns < 2 * narrow)):
            yield Strip(0, [0] if narrow == 1 else [0, columns - narrow], narrow)
    with when(columns > lanes - 1):
        vectors = (columns + (lanes - 1)) // lanes
        strips = (vectors + (widest - 1)) // widest
        for strip in span(0, strips):
            first = vectors * strip // strips
            for count in cases(vectors * (strip + 1) // strips - first, widest):
                last = least(columns - (first + 1) * lanes, (count - 1) * lanes)
                yield Strip(first * lanes, [*range(0, (count - 1) * lanes, lanes), last], lanes)


def many_columns(target: Target, precision: Precision, index: np.dtype) -> Callable[[Any], None]:
    simd = Simd(target, precision)

    def multiply(a: Lines, call: Call, piece: Piece) -> None:
        for left, places, lanes in _strips(simd, call.columns):
            b, start = call.b + left, Variable(piece.first_entry)
            size = len(places) * lanes * precision.summed.itemsize
            for row in span(piece.first_row, piece.end_row):
                end = end_of_row(a, piece, row)
                sums = [Variable(simd.lane(simd.zero, 0, lanes)) for _ in places]
                for entry in span(start, end):
                    with when(call.prefetches > 0):
                        coming = a.indices[least(entry + AHEAD, piece.end_entry - 1)]
                        (b + coming * call.columns).prefetch(size=size)
                    value = simd.lane(simd.splat(a.values + entry), 0, lanes)
                    line = b + a.indices[entry] * call.columns
                    for total, place in zip(sums, places, strict=True):
                        total += value * simd.load(line + place, lanes)
                y = piece.y + (row - piece.first_row) * call.columns + left
                for total, place in zip(sums, places, strict=True):
                    (y + place).write(total)
                start.set(end)

    return compressed_kernel(precision, index, multiply, has_row_sums=True)


def by_columns(target: Target, precision: Precision, index: np.dtype) -> Callable[[Any], None]:
    """The product with a CSC matrix, added to y. Any entry may reach any row: use one thread."""
    simd = Simd(target, precision)

    def multiply(a: Lines, call: Call, piece: Piece) -> None:
        for left, places, lanes in _strips(simd, call.columns):
            y, start = call.y + left, Variable(piece.first_entry)
            size = len(places) * lanes * precision.summed.itemsize
            for column in span(piece.first_row, piece.end_row):
                end = end_of_row(a, piece, column)
                line = [simd.load(call.b + column * call.columns + left + p, lanes) for p in places]
                for entry in span(start, end):
                    if lanes > 1:
                        with when(call.prefetches > 0):
                            coming = a.indices[least(entry + AHEAD, piece.end_entry - 1)]
                            (y + coming * call.columns).prefetch(size=size)
                    value = simd.lane(simd.splat(a.values + entry), 0, lanes)
                    row = y + a.indices[entry] * call.columns
                    # The last vector is read first, so that what it overlaps is added to once.
                    last = simd.load(row + places[-1], lanes) + value * line[-1]
                    for vector, place in zip(line[:-1], places, strict=False):
                        (row + place).write(simd.load(row + place, lanes) + value * vector)
                    (row + places[-1]).write(last)
                start.set(end)

    return compressed_kernel(precision, index, multiply, has_row_sums=False)
