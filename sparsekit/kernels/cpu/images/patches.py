"""Unfold some positions of a channels-last image into rows, for kernels that take no image."""

from collections.abc import Callable
from typing import Any, NamedTuple

from llvmlite import ir

from ..frame.operands import copy, pieces
from ..jit.control import span, when
from ..jit.job import Buffer, Count, reader, record
from ..jit.schedule import next_unit
from ..jit.target import Precision, Target
from ..jit.tracer import Pointer, Value, constant, tile
from ..simd.floats import Simd
from .geometry import Geometry

RUN = 8  # positions that one thread takes at a time


class Unfolding(NamedTuple):
    first: Count
    rows: Count
    x: Buffer
    patches: Buffer


def write_patch(simd: Simd, image: Geometry, x: Pointer, position: Value, patch: Pointer) -> None:
    """Copy the pixels that one position sees, with zeros for the padding."""
    rows_before = position // image.out_width
    number, across = rows_before // image.out_height, position - rows_before * image.out_width
    top = (rows_before - number * image.out_height) * image.stride_down - image.padding_top
    left = across * image.stride_across - image.padding_left
    for i in span(0, image.taps_down):
        for j in span(0, image.taps_across):
            down, beside = top + i * image.dilation_down, left + j * image.dilation_across
            tap = patch + (i * image.taps_across + j) * image.channels
            pixel = number * image.plane + down * image.width + beside
            is_within = (down > -1) & (down < image.height)
            is_within = is_within & (beside > -1) & (beside < image.width)
            with when(is_within):
                copy(simd, x + pixel * image.channels, tap, image.channels)
            with when(is_within ^ 1):
                for at, lanes in pieces(image.channels, simd.lanes):
                    (tap + at).write(Value(constant(ir.VectorType(tap.element, lanes), 0)))


def unfold(target: Target, precision: Precision) -> Callable[[Any], None]:
    simd, kind = Simd(target, precision), precision.stored
    arguments = reader(record(Unfolding, x=kind, patches=kind), record(Geometry))

    @tile
    def write_row(job: Unfolding, image: Geometry, row: Value) -> None:
        patch = job.patches + row * image.taps_down * image.taps_across * image.channels
        write_patch(simd, image, job.x, job.first + row, patch)

    def kernel(words: Any) -> None:
        team, job, image = arguments(words)
        while True:
            unit = next_unit(team, (job.rows + RUN - 1) // RUN)
            if unit < 0:
                return
            for row in range(unit * RUN, min(unit * RUN + RUN, job.rows)):
                write_row(job, image, row)

    return kernel
