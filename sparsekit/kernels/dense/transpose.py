"""Copy a row-major matrix into its transpose, a square of vectors at a time."""

from collections.abc import Callable
from typing import Any, NamedTuple

from ..jit.job import Buffer, Count, reader, record
from ..jit.schedule import next_unit
from ..jit.simd import Simd
from ..jit.target import Precision, Target
from ..jit.tracer import Value, least, span, tile

BLOCK = 128  # rows and columns that one thread takes at a time
THIN_BLOCK = 1024  # the same, where one side is shorter than a vector


class Transposition(NamedTuple):
    rows: Count
    columns: Count
    source: Buffer
    target: Buffer


def transpose(target: Target, precision: Precision) -> Callable[[Any], None]:
    """For float32 and float64."""
    simd, kind = Simd(target, precision), precision.summed
    lanes, arguments = simd.lanes, reader(record(Transposition, source=kind, target=kind))

    @tile
    def move_squares(job: Transposition, top: Value, end: Value, left: Value, right: Value) -> None:
        """A square that would pass an edge is moved back, and overlaps the one before."""
        for column in span(left, right, lanes):
            column = least(column, job.columns - lanes)
            for row in span(top, end, lanes):
                row = least(row, job.rows - lanes)
                source = job.source + row * job.columns + column
                square = [simd.load(source + job.columns * i) for i in range(lanes)]
                for i, vector in enumerate(simd.transpose(square)):
                    (job.target + (column + i) * job.rows + row).write(vector)

    def kernel(words: Any) -> None:
        team, job = arguments(words)
        is_thin = min(job.rows, job.columns) < lanes
        block = THIN_BLOCK if is_thin else BLOCK
        down, across = (job.rows + block - 1) // block, (job.columns + block - 1) // block
        while True:
            unit = next_unit(team, down * across)
            if unit < 0:
                return
            top, left = unit % down * block, unit // down * block
            end, right = min(top + block, job.rows), min(left + block, job.columns)
            if not is_thin:
                move_squares(job, top, end, left, right)
            elif job.rows < job.columns:
                for row in range(top, end):
                    for column in range(left, right):
                        job.target[column * job.rows + row] = job.source[row * job.columns + column]
            else:
                for column in range(left, right):
                    for row in range(top, end):
                        job.target[column * job.rows + row] = job.source[row * job.columns + column]

    return kernel
