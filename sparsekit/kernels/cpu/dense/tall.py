"""A dense product with one very long side, as a layer has with the nodes of a graph for rows.

The operands are read where they lie, since the long one is used too few times to be worth packing.
A register tile is some rows of `a`, whose numbers are broadcast, times a strip of the row-major b.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

from ..csr.spmm import Strip, strips
from ..jit.control import span
from ..jit.instructions import either, least
from ..jit.job import Buffer, Count, reader, record
from ..jit.schedule import each_unit
from ..jit.target import Precision, Target
from ..jit.tracer import CACHE_LINE, Pointer, Value, Variable, tile
from ..simd.floats import Simd

BLOCK = 96  # of the long side at a time. It is a multiple of every tile's height.
MOST_ROWS = 8  # in a tile: each takes an address register


class Tall(NamedTuple):
    """y = a · b + start. `start` is a row, such as a bias."""

    height: Count
    width: Count
    depth: Count
    units: Count
    a: Buffer  # (height, depth), or if the depth is the long side, (depth, height)
    b: Buffer
    start: Buffer
    y: Buffer
    others: Buffer  # if the depth is the long side: a plane like y for each unit after the first


def tall(target: Target, precision: Precision, is_deep: bool) -> Callable[[Any], None]:
    """A unit is a block of rows, or if it `is_deep`, a share of the depth with its own plane."""
    simd = Simd(target, precision)
    widest, line = 4 if target.registers > 16 else 3, CACHE_LINE // precision.summed.itemsize
    strip_lines = max(widest * simd.lanes // line, 1)

    def multiply_tile(
        call: Tall,
        strip: Strip,
        rows: list[Value],
        depths: tuple[Value, Value],
        y: Pointer,
        is_first: Value,
    ) -> None:
        """Every sum is loaded before any is stored, so rows and vectors may repeat or overlap."""
        first, end = depths
        outputs = [y + (row * call.width + strip.left) for row in rows]
        starts = [either(is_first, call.start + strip.left, each) for each in outputs]
        sums = [[Variable(simd.load(s + p, strip.lanes)) for p in strip.places] for s in starts]
        lefts = [call.a + (row if is_deep else row * call.depth) for row in rows]
        for k in span(first, end):
            b = call.b + (k * call.width + strip.left)
            vectors = [simd.load(b + place, strip.lanes) for place in strip.places]
            if is_deep:  # each tile fetches a different part of the next block
                (lefts[0] + (k + BLOCK) * call.height).prefetch(level=2)
                part = (rows[0] // len(rows) & (strip_lines - 1)) * line
                (b + (BLOCK * call.width + part)).prefetch(level=2)
            else:
                (lefts[0] + (2 * len(rows) * call.depth + k * len(rows))).prefetch()
            for left, own in zip(lefts, sums, strict=True):
                number = simd.splat(left + (k * call.height if is_deep else k))
                for total, vector in zip(own, vectors, strict=True):
                    total += simd.lane(number, 0, strip.lanes) * vector
        for output, own in zip(outputs, sums, strict=True):
            for place, total in zip(strip.places, own, strict=True):
                (output + place).write(total)

    def multiply_block(call: Tall, top: Value, bottom: Value, *others: Any) -> None:
        for strip in strips(simd, call.width, widest):
            count = len(strip.places)
            fitting = min((target.registers - count - 1) // count, MOST_ROWS)
            height = max(each for each in range(1, fitting + 1) if BLOCK % each == 0)
            for row in span(top, bottom, height):
                rows = [least(row + i, bottom - 1) for i in range(height)]
                multiply_tile(call, strip, rows, *others)

    @tile
    def multiply(team: Any, call: Tall) -> None:
        zero = call.units * 0
        for unit in each_unit(team, call.units):
            if is_deep:
                first, end = call.depth * unit // call.units, call.depth * (unit + 1) // call.units
                plane = call.others + (unit - 1) * call.height * call.width
                y = either(unit.equals(0), call.y, plane)
                for k in span(first, end, BLOCK):
                    depths = k, least(k + BLOCK, end)
                    multiply_block(call, zero, call.height, depths, y, k.equals(first))
            else:
                top, always = unit * BLOCK, zero.equals(0)
                bottom = least(top + BLOCK, call.height)
                multiply_block(call, top, bottom, (zero, call.depth), call.y, always)

    arrays = dict.fromkeys(["a", "b", "start", "y", "others"], precision.summed)
    arguments = reader(record(Tall, **arrays))

    def kernel(job: Any) -> None:
        team, call = arguments(job)
        multiply(team, call)

    return kernel
