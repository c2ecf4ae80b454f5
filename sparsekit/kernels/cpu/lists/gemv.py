"""A few rows on the lists layout: each lane sums one weight row, and looks its inputs up."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from ..frame.blocks import GROUP
from ..frame.epilogue import store_row_block
from ..frame.operands import Call, Unit, clear, load_rows
from ..frame.product import Stage, Tiling, product_kernel
from ..jit.control import span, when
from ..jit.instructions import align_stack, least, shuffle
from ..jit.target import Precision, Target
from ..jit.tracer import Pointer, Value, Variable
from ..simd.bfloat16_pairs import coupling_simd
from ..simd.floats import Simd
from ..simd.table_lookup import Planes, planes_pay
from . import word_lookup
from .layout import TALLEST, Lists, index_type, lists_record

BATCH = 4
COUPLED_COUNTS = (1, 2, 3, 4, 6, 8, 12, 16)  # of rows; any other takes as long as the next


def lists_simd(simd: Simd, in_registers: bool) -> Simd:
    """The vector layer for lookups and for panels.

    Couples need a column block of x to fit `in_registers`. A deep one's depth may also be odd.
    """
    return coupling_simd(simd.target, simd.precision) if in_registers else simd


def row_counts(simd: Simd) -> Sequence[int]:
    """The sizes of batch for which there is code."""
    return COUPLED_COUNTS if simd.couples_any_columns else range(1, BATCH + 1)


def tiling(simd: Simd, depth: int, in_registers: bool) -> Tiling:
    """How to cut a product. A column block of x fits `in_registers` at a depth of 64 or 128."""
    return Tiling(
        recipe=lists_gemv,
        settings=(index_type(depth), depth if in_registers else None),
        batch=row_counts(simd)[-1],
        sums=2 * TALLEST,  # a batch's sums are padded to a power of two
        spare=row_counts(simd)[-1] * TALLEST,
    )


def shares_decoding(simd: Simd, in_registers: bool) -> bool:
    """Whether a batch of rows takes one pass. Otherwise later rows find the row block in cache."""
    return in_registers and simd.lanes == GROUP


def lists_gemv(
    target: Target, precision: Precision, index: np.dtype, window: int | None
) -> Callable[[Any], None]:
    simd = lists_simd(Simd(target, precision), window is not None)
    layout = lists_record(precision.stored, index)
    return product_kernel(simd, layout, 1, load_rows, stage(simd, window, row_counts(simd)))


def stage(simd: Simd, window: int | None, counts: Sequence[int]) -> Stage:
    """The code that multiplies a batch by a chunk. `counts` are as from `row_counts`."""
    lanes, precision, tuning = simd.lanes, simd.precision, simd.tuning
    ahead = tuning.prefetch_entries

    def entries_at(weight: Lists, slot: Value, count: int) -> tuple[Pointer, Pointer]:
        """The values and columns from a slot on. As many are fetched from further ahead."""
        values, columns = weight.values + slot, weight.columns + slot
        (values + ahead).prefetch(size=count * precision.itemsize, level=tuning.prefetch_level)
        (columns + ahead).prefetch(level=tuning.prefetch_level)
        return values, columns

    def group_summer(weight: Lists, xs: list[Pointer]) -> word_lookup.GroupSummer:
        """The code that sums a group, looking up whole numbers or their byte planes."""
        find = simd.lookups(xs, window)
        planes = Planes(simd, xs[0], window) if window and planes_pay(simd, window) else None

        def sum_group(slot: Value, length: Value) -> list[list[Variable]]:
            totals = [[Variable(simd.zero) for _ in range(GROUP // lanes)] for _ in xs]
            end = slot + length * GROUP
            if planes:  # which take two entries of each row at once, and leave an odd one
                (own,) = totals
                for i in span(slot, end - GROUP, 2 * GROUP):
                    values, columns = entries_at(weight, i, 2 * GROUP)
                    for v, inputs in enumerate(planes.find(columns)):
                        own[v % len(own)] += simd.load(values + v * lanes) * inputs
                slot = slot + (length & -2) * GROUP
            for i in span(slot, end, GROUP):
                values, columns = entries_at(weight, i, GROUP)
                for v in range(GROUP // lanes):
                    for inputs, own in zip(find(columns + v * lanes), totals, strict=True):
                        own[v] += simd.load(values + v * lanes) * inputs
            return totals

        return sum_group

    def sum_tile(way: Simd, weight: Lists, tile: Value, xs: list[Pointer], sums: Pointer) -> None:
        if window and word_lookup.words_pay(way):
            entries = functools.partial(entries_at, weight)
            sum_group = word_lookup.group_summer(way, xs, window, entries)
        else:
            sum_group = group_summer(weight, xs)
        slot = Variable(weight.starts[tile])
        for group in span(weight.groups[tile], weight.groups[tile + 1]):
            rows, lengths = weight.rows + group * GROUP, weight.counts + group * GROUP
            rows.prefetch(ahead // 2, level=tuning.prefetch_level)
            lengths.prefetch(ahead // 2, level=tuning.prefetch_level)
            length = lengths[0]
            add_by_row(sum_group(slot, length), rows, sums)
            slot += length * GROUP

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

    def sum_row_block(
        way: Simd,
        call: Call,
        weight: Lists,
        unit: Unit,
        row_block: Value,
        row: Value | int,
        count: int,
    ) -> None:
        """Sum one row block for `count` rows of x, from `row` on. The last may be repeated."""
        height = weight.first_rows[row_block + 1] - weight.first_rows[row_block]
        width = _width(count)
        clear(simd, unit.sums, height * width)
        last = unit.rows - 1
        starts = [simd.held(unit.inputs) + unit.line * least(last, row + i) for i in range(count)]
        for column_block in span(0, weight.column_blocks):
            xs = [start + column_block * weight.depth for start in starts]
            sum_tile(way, weight, row_block * weight.column_blocks + column_block, xs, unit.sums)
        if count > 1:
            part_sums(unit, height, count)
        for i in span(0, least(unit.rows - row, count)):
            sums = unit.spare + i * TALLEST if count > 1 else unit.sums
            store_row_block(simd, call, weight, row_block, unit.first_row + row + i, sums)

    def part_sums(unit: Unit, height: Value, count: int) -> None:
        """Copy a row block's interleaved sums into the spare room, `TALLEST` for each row of x."""
        width = _width(count)
        for top in span(0, height, lanes):
            vectors = [simd.load(unit.sums + top * width + v * lanes) for v in range(width)]
            for _ in range(width.bit_length() - 1):
                twos = list(zip(vectors[::2], vectors[1::2], strict=True))
                vectors = [
                    shuffle(*two, range(odd, 2 * lanes, 2)) for odd in (0, 1) for two in twos
                ]
            for i, vector in enumerate(vectors[:count]):
                simd.store(unit.spare + top + i * TALLEST, vector)

    def multiply(simd: Simd, call: Call, weight: Lists, unit: Unit) -> None:
        holds_batch = counts[-1] >= BATCH and shares_decoding(simd, window is not None)
        if holds_batch or (window and planes_pay(simd, window)):
            align_stack()  # the lookup tables do not all fit in registers, so some spill
        for row_block in span(unit.first_row_block, unit.end_row_block):
            for way in simd.ways(unit.subnormals + weight.subnormals):
                # Subnormals are rare, so their fallback takes one row at a time.
                if way is simd and shares_decoding(simd, window is not None):
                    for fewer, count in zip([0, *counts], counts, strict=False):
                        with when((unit.rows > fewer) & (unit.rows < count + 1)):
                            sum_row_block(way, call, weight, unit, row_block, 0, count)
                else:
                    for row in span(0, unit.rows):
                        sum_row_block(way, call, weight, unit, row_block, row, 1)

    return multiply


def _width(rows: int) -> int:
    return 1 << (rows - 1).bit_length()
