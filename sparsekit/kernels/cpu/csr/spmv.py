"""A CSR matrix times a vector.

A loop for each short row would end at a mispredicted branch. So a block of rows is done in two
steps. One loop over its entries stores their products. Then each row's are loaded as a vector, with
the lanes past its end cleared, and a vector's worth of rows are summed together.
"""

from collections.abc import Callable
from typing import Any

import numpy as np

from ..jit.control import repeat, span, when
from ..jit.instructions import least
from ..jit.target import Precision, Target
from ..jit.tracer import Pointer, Value, Variable
from ..simd.floats import Simd
from .frame import SPARE, Call, Lines, Piece, compressed_kernel, end_of_row, fetch_ahead

BLOCK_ROWS = 256
BLOCK_ENTRIES = SPARE - 32  # a row's last vector is read whole


def one_column(target: Target, precision: Precision, index: np.dtype) -> Callable[[Any], None]:
    simd = Simd(target, precision)
    lanes = simd.lanes

    def products(a: Lines, call: Call, entry: Value) -> Value:
        fetch_ahead(a, entry)
        return simd.load(a.values + entry) * simd.lookup(call.b, None)(a.indices + entry)

    def product(a: Lines, call: Call, entry: Value) -> Value:
        return simd.load(a.values + entry, 1) * simd.load(call.b + a.indices[entry], 1)

    def sum_row(a: Lines, call: Call, start: Value, end: Value, y: Pointer) -> None:
        sums, whole = Variable(simd.zero), start + ((end - start) & -lanes)
        for entry in span(start, whole, lanes):
            sums += products(a, call, entry)
        total = Variable(simd.totals(sums))
        for entry in span(whole, end):
            total += product(a, call, entry)
        y.write(total)

    def store_products(a: Lines, call: Call, start: Value, end: Value, place: Pointer) -> None:
        whole = start + ((end - start) & -lanes)
        for entry in span(start, whole, lanes):
            (place + entry).write(products(a, call, entry))
        for entry in span(whole, end):
            (place + entry).write(product(a, call, entry))

    def sum_products(start: Value, end: Value, place: Pointer) -> Value:
        sums = Variable(simd.first_lanes(simd.load(place + start), end - start))
        for entry in span(start + lanes, end, lanes):
            sums += simd.first_lanes(simd.load(place + entry), end - entry)
        return Value(sums.llvm)

    def sum_block(a: Lines, call: Call, piece: Piece, top: Value, rows: Value, at: Value) -> None:
        place, start = piece.spare + at * -1, Variable(at)
        store_products(a, call, at, a.offsets[top + rows], place)
        for row in span(top, top + rows, lanes):
            sums = []
            for lane in range(lanes):
                end = a.offsets[row + lane + 1]
                sums.append(sum_products(start, end, place))
                start.set(end)
            (piece.y + (row - piece.first_row)).write(simd.folded(sums))

    def multiply(a: Lines, call: Call, piece: Piece) -> None:
        top, start = Variable(piece.first_row), Variable(piece.first_entry)
        rows = Variable(0)
        for _ in repeat(lambda: top < piece.end_row):
            rows.set(least(piece.end_row - top, BLOCK_ROWS) & -lanes)
            for _ in repeat(lambda: (rows > 0) & (a.offsets[top + rows] - start > BLOCK_ENTRIES)):
                rows.set(rows >> 1 & -lanes)
            with when(rows > 0):
                sum_block(a, call, piece, top, rows, start)
                start.set(a.offsets[top + rows])
            with when(rows.equals(0)):  # long rows, or the last few
                rows.set(least(piece.end_row - top, lanes))
                for row in span(top, top + rows):
                    end = end_of_row(a, piece, row)
                    sum_row(a, call, start, end, piece.y + (row - piece.first_row))
                    start.set(end)
            top.set(top + rows)

    return compressed_kernel(precision, index, multiply, "rows")
