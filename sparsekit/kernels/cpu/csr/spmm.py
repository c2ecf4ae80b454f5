"""A CSR or CSC matrix times a row-major matrix of any width.

A row of b is a few vectors as it lies, so nothing is transposed. A *strip* of columns is as wide as
the registers allow. Its last vector overlaps the one before, so no row is read past its end.
"""

import functools
import operator
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import numpy as np

from ..frame.traversal import flat_kernel
from ..jit.control import cases, span, when
from ..jit.instructions import least
from ..jit.job import Buffer, Count, at, record
from ..jit.target import Precision, Target
from ..jit.tracer import Pointer, Value, Variable
from ..simd.floats import Simd
from .frame import Call, Lines, Piece, compressed_kernel, end_of_row, fetch_ahead

SHORT_ROW, CHAINS = 15, 4  # a row of more entries has so many sums for each output
ADDED_AT_ONCE = 4096  # numbers of y, which stay in L1 while each plane is added


class Strip(NamedTuple):
    left: Value | int  # its first column
    places: list[Value | int]  # where each vector starts, from there
    lanes: int


def widest_strip(target: Target) -> int:
    """In vectors."""
    return min(target.registers - 3, 16)


def strips(simd: Simd, columns: Value, widest: int) -> Iterator[Strip]:
    """Emit the body for each shape of strip, and run it on the strips that cover `columns`."""
    lanes = simd.lanes
    for narrow in (1 << power for power in range(lanes.bit_length() - 1)):
        with when(columns.equals(narrow)):
            yield Strip(0, [0], narrow)
        if narrow > 1:
            with when((columns > narrow) & (columns < 2 * narrow)):
                yield Strip(0, [0, columns - narrow], narrow)
    with when(columns > lanes - 1):
        vectors = (columns + (lanes - 1)) // lanes
        total = (vectors + (widest - 1)) // widest
        for strip in span(0, total):
            first = vectors * strip // total
            for count in cases(vectors * (strip + 1) // total - first, widest):
                last = least(columns - (first + 1) * lanes, (count - 1) * lanes)
                yield Strip(first * lanes, [*range(0, (count - 1) * lanes, lanes), last], lanes)


def _fetch(row: Pointer, strip: Strip, itemsize: int) -> None:
    """Prefetch a row's part of the strip. Unless it is aligned, its end is in a further line."""
    row.prefetch(size=len(strip.places) * strip.lanes * itemsize)
    (row + strip.places[-1] + (strip.lanes - 1)).prefetch()


def many_columns(target: Target, precision: Precision, index: np.dtype) -> Callable[[Any], None]:
    simd = Simd(target, precision)

    def zeros(strip: Strip) -> list[Variable]:
        return [Variable(simd.lane(simd.zero, 0, strip.lanes)) for _ in strip.places]

    def add_entries(
        a: Lines, call: Call, piece: Piece, strip: Strip, first: Value, sums: list[list[Variable]]
    ) -> None:
        """Add the products of consecutive entries, each to its own sums."""
        b = call.b + strip.left
        with when(call.ahead > 0):
            for i in range(len(sums)):
                coming = a.indices[least(first + i + call.ahead, piece.end_entry - 1)]
                _fetch(b + coming * call.columns, strip, precision.summed.itemsize)
        for i, own in enumerate(sums):
            value = simd.lane(simd.splat(a.values + first + i), 0, strip.lanes)
            line = b + a.indices[first + i] * call.columns
            for total, place in zip(own, strip.places, strict=True):
                total += value * simd.load(line + place, strip.lanes)

    def multiply(a: Lines, call: Call, piece: Piece) -> None:
        for strip in strips(simd, call.columns, widest_strip(target)):
            start = Variable(piece.first_entry)
            for row in span(piece.first_row, piece.end_row):
                end, sums = end_of_row(a, piece, row), zeros(strip)
                fetch_ahead(a, start)
                if len(sums) <= 2:  # each sum would wait for the one before
                    with when(end - start > SHORT_ROW):
                        others = [zeros(strip) for _ in range(CHAINS - 1)]
                        whole = start + ((end - start) & -CHAINS)
                        for entry in span(start, whole, CHAINS):
                            add_entries(a, call, piece, strip, entry, [sums, *others])
                        for total, *parts in zip(sums, *others, strict=True):
                            total += functools.reduce(operator.add, parts)
                        start.set(whole)
                for entry in span(start, end):
                    add_entries(a, call, piece, strip, entry, [sums])
                y = piece.y + (row - piece.first_row) * call.columns + strip.left
                for total, place in zip(sums, strip.places, strict=True):
                    (y + place).write(total)
                start.set(end)

    return compressed_kernel(precision, index, multiply, "rows")


def by_columns(target: Target, precision: Precision, index: np.dtype) -> Callable[[Any], None]:
    """The product with a CSC matrix, in planes that `add_planes` then adds up."""
    simd = Simd(target, precision)

    def multiply(a: Lines, call: Call, piece: Piece) -> None:
        for strip in strips(simd, call.columns, widest_strip(target)):
            left, places, lanes = strip
            y, start = piece.y + left, Variable(piece.first_entry)
            for column in span(piece.first_row, piece.end_row):
                end = end_of_row(a, piece, column)
                line = [simd.load(call.b + column * call.columns + left + p, lanes) for p in places]
                for entry in span(start, end):
                    if lanes > 1:
                        with when(call.ahead > 0):
                            coming = a.indices[least(entry + call.ahead, piece.end_entry - 1)]
                            _fetch(y + coming * call.columns, strip, precision.summed.itemsize)
                    value = simd.lane(simd.splat(a.values + entry), 0, lanes)
                    row = y + a.indices[entry] * call.columns
                    # The last vector is read first, so that what it overlaps is added to once.
                    last = simd.load(row + places[-1], lanes) + value * line[-1]
                    for vector, place in zip(line[:-1], places, strict=False):
                        (row + place).write(simd.load(row + place, lanes) + value * vector)
                    (row + places[-1]).write(last)
                start.set(end)

    return compressed_kernel(precision, index, multiply, "planes")


class Planes(NamedTuple):
    size: Count  # of y, and of each of the others
    count: Count
    y: Buffer
    others: Buffer


def add_planes(_: Target, dtype: np.dtype) -> Callable[[Any], None]:
    def visit(planes: Planes, first: int, count: int) -> None:
        y = at(planes.y, first)
        for plane in range(planes.count):
            other = at(planes.others, plane * planes.size + first)
            for i in range(count):
                y[i] += other[i]

    return flat_kernel(visit, ADDED_AT_ONCE, record(Planes, y=dtype, others=dtype))
