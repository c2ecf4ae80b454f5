"""A few rows on the lists layout: each lane sums one weight row, and looks its inputs up."""

from collections.abc import Callable
from typing import Any

import numpy as np

from ..frame.operands import Call, Unit, clear, load_rows, store_slab
from ..frame.prefetching import prefetching_for
from ..frame.product import Stage, Tiling, product_kernel
from ..frame.slabs import GROUP
from ..jit.planes import Planes, planes_pay
from ..jit.simd import Simd
from ..jit.target import Precision, Target
from ..jit.tracer import Pointer, Value, Variable, cases, span
from .layout import TALLEST, Lists, index_type, lists_record

BATCH = 4


def tiling(depth: int, in_registers: bool) -> Tiling:
    """How to cut a product. A step of x fits `in_registers` at a depth of 32, 64 or 128."""
    settings = (index_type(depth), depth if in_registers else None)
    return Tiling(
        recipe=lookup, settings=settings, batch=BATCH, sums=BATCH * TALLEST, spare=TALLEST
    )


def shares_decoding(simd: Simd, in_registers: bool) -> bool:
    """Whether a batch of rows takes one pass. Otherwise later rows find the slab in cache."""
    return in_registers and simd.lanes == GROUP


def lookup(
    target: Target, precision: Precision, index: np.dtype, window: int | None
) -> Callable[[Any], None]:
    simd = Simd(target, precision)
    layout = lists_record(precision.stored, index)
    return product_kernel(simd, layout, 1, load_rows, stage(simd, window, BATCH))


def stage(simd: Simd, window: int | None, most_rows: int) -> Stage:
    """The code that multiplies a batch of `most_rows` or fewer by a block of slabs."""
    lanes, precision, fetch = simd.lanes, simd.precision, prefetching_for(simd.target)
    ahead = fetch.ahead // 4  # in slots

    def entries_at(weight: Lists, slot: Value, count: int) -> tuple[Pointer, Pointer]:
        """The values and columns from a slot on. As many are fetched from further ahead."""
        values, columns = weight.values + slot, weight.columns + slot
        (values + ahead).prefetch(size=count * precision.itemsize, level=fetch.level)
        (columns + ahead).prefetch(level=fetch.level)
        return values, columns

    def sum_tile(weight: Lists, tile: Value, xs: list[Pointer], sums: Pointer) -> None:
        find, slot = simd.lookups(xs, window), Variable(weight.starts[tile])
        planes = Planes(simd, xs[0], window) if window and planes_pay(simd, window) else None
        for group in span(weight.groups[tile], weight.groups[tile + 1]):
            rows, counts = weight.rows + group * GROUP, weight.counts + group * GROUP
            rows.prefetch(ahead // 2, level=fetch.level)
            counts.prefetch(ahead // 2, level=fetch.level)
            totals = [[Variable(simd.zero) for _ in range(GROUP // lanes)] for _ in xs]
            end = slot + counts[0] * GROUP
            if planes:  # which take two entries of each row at once, and leave an odd one
                (own,) = totals
                for i in span(slot, end - GROUP, 2 * GROUP):
                    values, columns = entries_at(weight, i, 2 * GROUP)
                    for v, inputs in enumerate(planes.find(columns)):
                        own[v % len(own)] += simd.load(values + v * lanes) * inputs
                slot += (counts[0] & -2) * GROUP
            for i in span(slot, end, GROUP):
                values, columns = entries_at(weight, i, GROUP)
                for v in range(GROUP // lanes):
                    for inputs, own in zip(find(columns + v * lanes), totals, strict=True):
                        own[v] += simd.load(values + v * lanes) * inputs
            slot.set(end)
            add_by_row(totals, rows, sums)

    def add_by_row(totals: list[list[Variable]], rows: Pointer, sums: Pointer) -> None:
        """Add a group's sums to those of its weight rows, undoing the order that packing gave them.

        A weight row's sums lie side by side, and are added at once.
        """
        width = _width(len(totals))
        for v in range(GROUP // lanes):
            padding = [simd.zero] * (width - len(totals))
            squares = simd.transpose([*(own[v] for own in totals), *padding])
            for r in range(lanes):
                target = sums + rows[v * lanes + r] * width
                new = simd.lane(squares[r % width], r // width * width, width)
                simd.store(target, simd.load(target, width) + new)

    def sum_slab(
        call: Call, weight: Lists, unit: Unit, slab: Value, row: Value | int, count: int
    ) -> None:
        """Sum one slab for `count` rows of the batch, from `row` on."""
        height, width = weight.first_rows[slab + 1] - weight.first_rows[slab], _width(count)
        clear(simd, unit.sums, height * width)
        for step in span(0, weight.steps):
            x = unit.inputs + unit.line * row + step * weight.depth
            xs = [x + unit.line * i for i in range(count)]
            sum_tile(weight, slab * weight.steps + step, xs, unit.sums)
        for i in span(0, count):
            sums = unit.sums
            if count > 1:  # the rows' sums are interleaved, so this one's are gathered first
                sums = unit.spare
                for r in span(0, height):
                    simd.store(sums + r, simd.load(unit.sums + r * width + i, 1))
            store_slab(simd, call, weight, slab, unit.first_row + row + i, sums)

    def multiply(simd: Simd, call: Call, weight: Lists, unit: Unit) -> None:
        for slab in span(unit.first_slab, unit.end_slab):
            if shares_decoding(simd, window is not None):
                for count in cases(unit.rows, most_rows):
                    sum_slab(call, weight, unit, slab, 0, count)
            else:
                for row in span(0, unit.rows):
                    sum_slab(call, weight, unit, slab, row, 1)

    return multiply


def _width(rows: int) -> int:
    return 1 << (rows - 1).bit_length()
