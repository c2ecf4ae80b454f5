"""`left @ b.T` at a CSR matrix's entries alone: the gradient of its values."""

from collections.abc import Callable
from typing import Any

import numpy as np

from ..jit.control import span, when
from ..jit.instructions import least
from ..jit.target import Precision, Target
from ..jit.tracer import Pointer, Value, Variable
from ..simd.floats import Simd
from .frame import Call, Lines, Piece, compressed_kernel, end_of_row

MOST_TOGETHER = 4  # entries that share each load of their row of `left`


def sampled(target: Target, precision: Precision, index: np.dtype) -> Callable[[Any], None]:
    """Each entry's dot product is added to its place in y. The matrix's values are not read."""
    simd = Simd(target, precision)
    lanes, together = simd.lanes, min(MOST_TOGETHER, simd.lanes)

    def add(place: Pointer, sums: Value) -> None:
        place.write(place.read(sums.llvm.type) + sums)

    def dots(call: Call, left: Pointer, lines: list[Pointer], coming: list[Pointer]) -> Value:
        sums, whole = [Variable(simd.zero) for _ in lines], call.columns & -lanes
        with when(call.ahead > 0):
            for line in coming:
                (line + (call.columns - 1)).prefetch()
        for column in span(0, whole, lanes):
            with when(call.ahead > 0):
                for line in coming:
                    (line + column).prefetch()
            shared = simd.load(left + column)
            for total, line in zip(sums, lines, strict=True):
                total += shared * simd.load(line + column)
        with when(whole < call.columns):  # the row's last vector, less the lanes that are done
            last = call.columns - lanes
            shared = simd.load(left + last)
            for total, line in zip(sums, lines, strict=True):
                total += simd.later_lanes(shared * simd.load(line + last), whole - last)
        return simd.totals(simd.folded(sums), len(lines))

    def add_wide_row(
        a: Lines, call: Call, piece: Piece, left: Pointer, start: Value, end: Value
    ) -> None:
        def lines(first: Value, last: Value) -> list[Pointer]:
            entries = [least(first + i, last) for i in range(together)]
            return [call.b + a.indices[entry] * call.columns for entry in entries]

        for entry in span(start, end, together):
            coming = lines(entry + call.ahead, piece.end_entry - 1)
            sums = dots(call, left, lines(entry, end - 1), coming)
            with when(entry + (together - 1) < end):
                add(call.y + entry, sums)
            with when(entry + together > end):
                for i in range(together - 1):
                    with when(entry + i < end):
                        add(call.y + entry + i, simd.lane(sums, i))

    def add_narrow_row(
        a: Lines, call: Call, piece: Piece, left: Pointer, start: Value, end: Value
    ) -> None:
        for entry in span(start, end):
            with when(call.ahead > 0):
                coming = a.indices[least(entry + call.ahead, piece.end_entry - 1)]
                (call.b + coming * call.columns).prefetch()
            line = call.b + a.indices[entry] * call.columns
            total = Variable(simd.lane(simd.zero, 0))
            for column in span(0, call.columns):
                total += simd.load(left + column, 1) * simd.load(line + column, 1)
            add(call.y + entry, total)

    def multiply(a: Lines, call: Call, piece: Piece) -> None:
        start = Variable(piece.first_entry)
        for row in span(piece.first_row, piece.end_row):
            end, left = end_of_row(a, piece, row), call.left + row * call.columns
            with when(call.columns < lanes):
                add_narrow_row(a, call, piece, left, start, end)
            with when(call.columns > lanes - 1):
                add_wide_row(a, call, piece, left, start, end)
            start.set(end)

    return compressed_kernel(precision, index, multiply, "entries")
