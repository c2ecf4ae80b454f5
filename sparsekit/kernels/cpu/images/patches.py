"""Unfold some positions of a channels-last image into rows, for kernels that take no image."""

from collections.abc import Callable
from typing import Any, NamedTuple

from llvmlite import ir

from ..frame.operands import copy, pieces
from ..jit.control import span, when
from ..jit.job import Buffer, Count, reader, record
from ..jit.schedule import next_unit
from ..jit.target import Precision, Target
from ..jit.tracer import Value, constant, tile
from ..simd.floats import Simd
from .geometry import Geometry

RUN = 8  # positions that one thread takes at a time


class Unfolding(NamedTuple):
    first: Count
    rows: Count
    x: Buffer
    patches: Buffer


def unfold(target: Target, precision: Precision) -> Callable[[Any], None]:
    simd, kind = Simd(target, precision), precision.stored
    arguments = reader(record(Unfolding, x=kind, patches=kind), record(Geometry))

    @tile
    def write_patch(job: Unfolding, image: Geometry, row: Value) -> None:
        rows_before = (job.first + row) // image.out_width
        number, across = rows_before // image.out_height, job.first + row
        across = across - rows_before * image.out_width
        top = (rows_before - number * image.out_height) * image.stride_down - image.padding_top
        left = across * image.stride_across - image.padding_left
        for i in span(0, image.taps_down):
            for j in span(0, image.taps_across):
                down, beside = top + i * image.dilation_down, left + j * image.dilation_across
                tap = (row * image.taps_down + i) * image.taps_across + j
                patch = job.patches + tap * image.channels
                pixel = number * image.plane + down * image.width + beside
                is_within = (down > -1) & (down < image.height)
                is_within = is_within & (beside > -1) & (beside < image.width)
                with when(is_within):
                    copy(simd, job.x + pixel * image.channels, patch, image.channels)
                with when(is_within ^ 1):
                    for at, lanes in pieces(image.channels, simd.lanes):
                        (patch + at).write(Value(constant(ir.VectorType(patch.element, lanes), 0)))

    def kernel(words: Any) -> None:
        team, job, image = arguments(words)
        while True:
            unit = next_unit(team, (job.rows + RUN - 1) // RUN)
            if unit < 0:
                return
            for row in range(unit * RUN, min(unit * RUN + RUN, job.rows)):
                write_patch(job, image, row)

    return kernel
