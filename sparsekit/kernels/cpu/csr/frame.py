"""What the kernels on a matrix's own compressed arrays share: operands, units of work and checks.

A unit is an equal share of the entries, with each row counted as `ROW_LOAD` more. A long row may be
cut between units. The unit that has its end stores that part's sums, each other one keeps a
*carry*, and the last thread to finish adds the carries in order. Units do not depend on the number
of threads, so neither do the results.

A CSC matrix is the exception: any entry may reach any row of y. It has a unit for each thread, and
each unit adds into a *plane* of its own, which is like y.

Unless a matrix is trusted, a unit's offsets and indices are checked before any is followed.
"""

from collections.abc import Callable
from typing import Any, Literal, NamedTuple

import numpy as np
from numba.extending import register_jitable

from ..jit.instructions import least
from ..jit.job import Buffer, Count, at, reader, record
from ..jit.schedule import count_finished, next_unit
from ..jit.target import Precision
from ..jit.tracer import Value, tile
from .checks import count_falls, count_strays

ROW_LOAD = 4
LONG_ROW = 1024  # entries: a shorter row is never cut
MOST_UNITS = 256
STREAM_AHEAD = 512  # entries, by which the matrix's own arrays are prefetched
SPARE = 2048 + 32  # numbers of scratch for each thread
NO_CARRY, MALFORMED = -1, -2


class Lines(NamedTuple):
    """The arrays of a CSR matrix, or those of a CSC one, whose columns then count as rows."""

    rows: Count
    width: Count  # every index is below this
    stored: Count  # the length of `indices` and of `values`
    offsets: Buffer
    indices: Buffer
    values: Buffer
    is_trusted: Count


class Call(NamedTuple):
    """The dense operands. They are row-major, in the dtype that sums are made in."""

    columns: Count
    units: Count
    ahead: Count  # entries by which rows of b are prefetched; zero if they are not
    b: Buffer
    left: Buffer  # a sampled product's other operand, or the planes after the first, which is y
    y: Buffer
    marks: Buffer  # int64: whether the matrix is malformed, then the row of each unit's carry
    scratch: Buffer  # SPARE for each thread, then `columns` for each unit


class Piece(NamedTuple):
    """Rows to multiply. The first starts at `first_entry`, and none goes past `end_entry`."""

    first_row: Count
    end_row: Count
    first_entry: Count
    end_entry: Count
    y: Buffer  # where the first row's sums go, or the unit's plane
    spare: Buffer


def end_of_row(a: Lines, piece: Piece, row: Value) -> Value:
    return least(a.offsets[row + 1], piece.end_entry)


def fetch_ahead(a: Lines, entry: Value) -> None:
    (a.values + (entry + STREAM_AHEAD)).prefetch()
    (a.indices + (entry + STREAM_AHEAD)).prefetch()


def compressed_kernel(
    precision: Precision,
    index: np.dtype,
    multiply: Callable[[Lines, Call, Piece], None],
    output: Literal["rows", "planes", "entries"],
) -> Callable[[Any], None]:
    """Make the kernel that takes units until none is left, and gives each to traced `multiply`."""
    has_row_sums, has_planes = output == "rows", output == "planes"
    numbers = dict.fromkeys(["b", "left", "y", "scratch"], precision.summed)
    arguments = reader(
        record(Lines, offsets=index, indices=index, values=precision.stored),
        record(Call, marks=np.int64, **numbers),
    )
    multiply_piece = tile(multiply)

    def kernel(job: Any) -> None:
        team, a, call = arguments(job)
        spare, carries = at(call.scratch, team.part * SPARE), at(call.scratch, team.parts * SPARE)
        done, previous, end = 0, -2, (0, 0)
        while True:
            unit = next_unit(team, call.units)
            if unit < 0:
                break
            first_row, first_entry = end if unit == previous + 1 else _start(a, unit, call.units)
            end_row, end_entry = end = _start(a, unit + 1, call.units)
            done, previous = done + 1, unit
            if not (a.is_trusted or _is_sound(a, first_row, end_row, first_entry, end_entry)):
                call.marks[1 + unit] = MALFORMED
                continue
            cut = max(first_entry, np.int64(a.offsets[end_row]))
            call.marks[1 + unit] = end_row if cut < end_entry else NO_CARRY
            y = at(call.y, first_row * call.columns)
            if has_planes:
                size = a.width * call.columns
                y = at(call.left, (unit - 1) * size) if unit else call.y
                for i in range(size):
                    y[i] = 0
            piece = Piece(first_row, end_row, first_entry, end_entry, y, spare)
            for _ in range(1 + (cut < end_entry)):
                multiply_piece(a, call, piece)
                carry = y if has_planes else at(carries, unit * call.columns)
                piece = Piece(end_row, end_row + 1, cut, end_entry, carry, spare)
        if done > 0 and count_finished(team, done) == call.units:
            _finish(call, carries, has_row_sums)

    return kernel


@register_jitable
def _start(a: Lines, unit: int, units: int) -> tuple[int, int]:
    """The row and the entry at which a unit starts. It is safe on any offsets."""
    total = np.int64(a.offsets[a.rows])
    if unit == 0:
        return 0, 0
    if unit == units:
        return a.rows, total  # type: ignore[return-value]
    goal = (total + a.rows * ROW_LOAD) * unit // units
    row, end = 0, a.rows
    while end - row > 1:
        middle = (row + end) >> 1
        if a.offsets[middle] + middle * ROW_LOAD <= goal:
            row = middle
        else:
            end = middle
    first, last = np.int64(a.offsets[row]), np.int64(a.offsets[row + 1])
    return row, min(goal - row * ROW_LOAD, last) if last - first >= LONG_ROW else first  # type: ignore[return-value]


@register_jitable
def _is_sound(a: Lines, first_row: int, end_row: int, first_entry: int, end_entry: int) -> bool:
    last_row = min(end_row + 1, a.rows)
    if a.offsets[0] != 0 or first_row > end_row:
        return False
    if not 0 <= a.offsets[first_row] <= first_entry <= end_entry <= a.offsets[last_row] <= a.stored:
        return False
    offsets = at(a.offsets, first_row)
    if count_falls(offsets, last_row - first_row):
        return False
    return not count_strays(at(a.indices, first_entry), end_entry - first_entry, a.width)


@register_jitable
def _finish(call: Call, carries: Buffer, has_row_sums: bool) -> None:
    call.marks[0] = 0
    for unit in range(call.units):
        row = call.marks[1 + unit]
        if row == MALFORMED:
            call.marks[0] = 1
        elif row != NO_CARRY and has_row_sums:
            for column in range(call.columns):
                call.y[row * call.columns + column] += carries[unit * call.columns + column]
