"""Copy row-major matrices into their transposes, a square of vectors at a time."""

from collections.abc import Callable
from typing import Any, NamedTuple

from llvmlite import ir

from ..jit.control import span
from ..jit.instructions import least
from ..jit.job import Buffer, Count, at, reader, record
from ..jit.schedule import next_unit
from ..jit.target import Precision, Target
from ..jit.tracer import Value, tile
from ..simd.floats import Simd

BLOCK = 128  # rows and columns that one thread takes at a time
THIN_BLOCK = 1024  # the same, where one side is shorter than a vector


class Transposition(NamedTuple):
    matrices: Count
    rows: Count
    columns: Count
    pitch: Count  # from one row of the target to the next: `rows` or more
    source: Buffer
    target: Buffer


def transpose(target: Target, precision: Precision) -> Callable[[Any], None]:
    simd, kind = Simd(target, precision), precision.stored
    lanes, arguments = simd.lanes, reader(record(Transposition, source=kind, target=kind))

    @tile
    def move_squares(job: Transposition, top: Value, end: Value, left: Value, right: Value) -> None:
        """A square that would pass an edge is moved back, and overlaps the one before."""
        stored = ir.VectorType(job.source.element, lanes)
        for column in span(left, right, lanes):
            column = least(column, job.columns - lanes)
            for row in span(top, end, lanes):
                row = least(row, job.rows - lanes)
                source = job.source + row * job.columns + column
                square = [(source + job.columns * i).read(stored) for i in range(lanes)]
                for i, vector in enumerate(simd.transpose(square)):
                    (job.target + (column + i) * job.pitch + row).write(vector)

    def kernel(words: Any) -> None:
        team, whole = arguments(words)
        rows, columns, pitch = whole.rows, whole.columns, whole.pitch
        is_thin = min(rows, columns) < lanes
        block = THIN_BLOCK if is_thin else BLOCK
        down, across = (rows + block - 1) // block, (columns + block - 1) // block
        while True:
            unit = next_unit(team, whole.matrices * down * across)
            if unit < 0:
                return
            matrix, unit = unit // (down * across), unit % (down * across)
            source = at(whole.source, matrix * rows * columns)
            target = at(whole.target, matrix * pitch * columns)
            top, left = unit % down * block, unit // down * block
            end, right = min(top + block, rows), min(left + block, columns)
            if not is_thin:
                job = Transposition(1, rows, columns, pitch, source, target)
                move_squares(job, top, end, left, right)
            elif rows < columns:
                for row in range(top, end):
                    for column in range(left, right):
                        target[column * pitch + row] = source[row * columns + column]
            else:
                for column in range(left, right):
                    for row in range(top, end):
                        target[column * pitch + row] = source[row * columns + column]

    return kernel
