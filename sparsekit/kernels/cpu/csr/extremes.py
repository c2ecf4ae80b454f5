"""A CSR product that takes each row's greatest or least term in place of their sum.

The gradient goes to the terms that equal the result: to the first, or to all in equal parts.
Matrices are trusted, and have int32 indices.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from ..frame.traversal import row_block_kernel
from ..jit.control import span
from ..jit.job import Buffer, Count, at, record
from ..jit.target import Target
from ..jit.tracer import CACHE_LINE, I8, Pointer, Value, tile
from .frame import Lines

BLOCK_ROWS = 64
AHEAD = 8  # entries, by which rows of the dense operands are prefetched


class Extremes(NamedTuple):
    """The dense arrays are row-major. The last four are only for the gradients."""

    row_blocks: Count
    columns: Count
    sign: Count  # 1 for the greatest, and -1 for the least
    shares_ties: Count
    b: Buffer
    y: Buffer
    marks: Buffer  # int32, like y: how many terms equal it, or else the entry of the first
    order: Buffer = 0  # for each entry of the transpose, its place among the values
    grad: Buffer = 0
    grad_b: Buffer = 0  # zeros
    grad_values: Buffer = 0


def _kernel(visit: Callable[..., None], dtype: np.dtype) -> Callable[[Any], None]:
    numbers = dict.fromkeys(["b", "y", "grad", "grad_b", "grad_values"], dtype)
    return row_block_kernel(
        visit,
        record(Extremes, marks=np.int32, order=np.int32, **numbers),
        record(Lines, offsets=np.int32, indices=np.int32, values=dtype),
    )


@tile
def _fetch(row: Pointer, size: Value) -> None:
    for offset in span(0, size, CACHE_LINE):
        (row.to(I8) + offset).prefetch()


def extremes(_: Target, dtype: np.dtype, has_marks: bool) -> Callable[[Any], None]:
    """An empty row gives zeros, and a NaN among the terms gives NaN."""
    number, size = dtype.type, dtype.itemsize

    def visit(given: tuple, block: int) -> None:
        call, a = given
        width, sign = call.columns, number(call.sign)
        for row in range(block * BLOCK_ROWS, min((block + 1) * BLOCK_ROWS, a.rows)):
            first, end, y = a.offsets[row], a.offsets[row + 1], at(call.y, row * width)
            for column in range(width):
                y[column] = number(-np.inf if first < end else 0)
            for entry in range(first, end):
                coming = a.indices[min(entry + AHEAD, a.stored - 1)]
                _fetch(at(call.b, coming * width), width * size)
                line, value = at(call.b, a.indices[entry] * width), sign * a.values[entry]
                for column in range(width):
                    term = value * line[column]
                    y[column] = term if (term > y[column]) | (term != term) else y[column]
            for column in range(width if first < end else 0):
                y[column] *= sign
            if has_marks:
                marks = at(call.marks, row * width)
                for column in range(width):
                    marks[column] = 0
                for entry in range(end - 1, first - 1, -1):
                    line, value = at(call.b, a.indices[entry] * width), a.values[entry]
                    for column in range(width):
                        term = value * line[column]
                        mark = np.int32(marks[column] + 1 if call.shares_ties else entry)
                        is_hit = (term == y[column]) | (term != term)
                        marks[column] = mark if is_hit else marks[column]

    return _kernel(visit, dtype)


def gradients(_: Target, dtype: np.dtype, of_values: bool) -> Callable[[Any], None]:
    """It takes the transpose's indices, and a `grad` that has been divided among the ties."""
    number, size = dtype.type, dtype.itemsize

    def visit(given: tuple, block: int) -> None:
        call, a = given
        width = call.columns
        for row in range(block * BLOCK_ROWS, min((block + 1) * BLOCK_ROWS, a.rows)):
            b, grad_b = at(call.b, row * width), at(call.grad_b, row * width)
            for entry in range(a.offsets[row], a.offsets[row + 1]):
                coming = a.indices[min(entry + AHEAD, a.stored - 1)] * width
                _fetch(at(call.grad, coming), width * size)
                _fetch(at(call.y, coming), width * size)
                start, place = a.indices[entry] * width, call.order[entry]
                y, grad, marks = at(call.y, start), at(call.grad, start), at(call.marks, start)
                value, total = a.values[place], number(0)
                for column in range(width):
                    term, incoming = value * b[column], grad[column]
                    is_tied = (term == y[column]) | (term != term)
                    is_hit = is_tied if call.shares_ties else marks[column] == place
                    grad_b[column] += value * incoming if is_hit else number(0)
                    if of_values:
                        total += b[column] * incoming if is_hit else number(0)
                if of_values:
                    call.grad_values[place] = total

    return _kernel(visit, dtype)
