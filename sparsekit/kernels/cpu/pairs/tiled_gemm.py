"""Many rows on the pairs layout, in register tiles. It is for AVX-512.

Two column blocks are taken at once, so that each weight row's columns make one 64-bit mask.
"""

from collections.abc import Callable
from dataclasses import replace
from typing import Any, NamedTuple

from llvmlite import ir

from ....host.machine import Caches
from ..frame.blocks import GROUP
from ..frame.operands import widened
from ..frame.panels import chunk_size, panel_kernel, panel_tiling, vectors_in_l1
from ..frame.product import Tiling
from ..frame.tile_work import TileWork, Totals
from ..frame.tiles import AnyRow, add_next_line, add_tile, fitting_height, tiles_of_group
from ..jit.control import span
from ..jit.instructions import choose, count_ones, least
from ..jit.target import Precision, Target
from ..jit.tracer import I32, I64, Pointer, Value, Variable, builder
from ..simd.floats import Simd
from . import gemv, layout
from .gemm import OVERFLOW, VECTORS, most_leftover
from .layout import TILE, Pairs, pairs_record

COLUMN_BLOCKS = 2  # of the layout's, at once
DEPTH = COLUMN_BLOCKS * layout.DEPTH
NARROW = 4  # vectors: up to this many, walking the masks sets the pace
MOST_SHARED = 14  # lines: two rows have 16 in common on average, and seldom fewer than this
_EVERY_FOURTH = 0x1111_1111_1111_1111  # bit
_MASK_ROOM = 4 * GROUP  # numbers of 32 bits, for two masks of each row


class _Row(NamedTuple):
    """One weight row's part of two column blocks."""

    lines: Value  # two bits of every four
    seconds: Value  # the one of each two whose value is stored second
    values: Pointer

    def weight(self, simd: Simd, line: Value) -> Value:
        place = (line >> 2) * 2 + (self.seconds >> line & 1)
        return simd.splat_operand(self.values + place * GROUP)


def tiling(simd: Simd, caches: Caches, n_in: int) -> Tiling:
    """How to cut a product: in panels of which two column blocks fit L1."""
    vectors = min(VECTORS, vectors_in_l1(simd, caches) // DEPTH)
    row_blocks = chunk_size(simd, caches, vectors)
    usual = panel_tiling(pairs_tiled_gemm, simd, n_in, vectors, OVERFLOW, row_blocks)
    return replace(usual, spare=_MASK_ROOM + COLUMN_BLOCKS * TILE, last_rows=gemv.tiling(simd))


def pairs_tiled_gemm(target: Target, precision: Precision) -> Callable[[Any], None]:
    simd = Simd(target, precision)

    def sweep(weight: Pairs, work: TileWork) -> None:
        last = choose(work.columns > layout.DEPTH, work.tile + 1, work.tile)
        places = work.spare.to(I64), work.spare.to(I64) + GROUP
        tallest = fitting_height(simd, work.vectors)
        for place, masks in zip(places, _masks(weight, work.tile, last), strict=True):
            place.write(masks)
        inside = Value(I64(-1)) >> (Value(I64(DEPTH)) - work.columns)
        count = (last - work.tile + 1) * TILE
        values = widened(simd, weight.values + work.tile * TILE, count, work.spare + _MASK_ROOM)

        later, share = work.tile + COLUMN_BLOCKS, COLUMN_BLOCKS * TILE // GROUP
        (weight.selectors + later * GROUP).prefetch(size=COLUMN_BLOCKS * GROUP * 4)
        for top, height in tiles_of_group(tallest):
            ahead = weight.values + later * TILE + top * share
            ahead.prefetch(size=height * share * precision.itemsize)
            totals = [Totals(work) for _ in range(height)]
            lines, seconds = ([place[top + r] for r in range(height)] for place in places)
            rows = [_Row(lines[r] & inside, seconds[r], values + top + r) for r in range(height)]
            (_add_two if height == 2 else add_tile)(work, rows, totals)
            for r, own in enumerate(totals):
                own.add_to(work.sums + (top + r) * work.width)

    record, last_rows = pairs_record(precision.stored), gemv.stage(simd, most_leftover(simd))
    widest = VECTORS + OVERFLOW
    return panel_kernel(
        simd,
        record,
        widest,
        sweep,
        last_rows,
        column_blocks_at_once=COLUMN_BLOCKS,
        stores_first=True,
    )


def _add_two(work: TileWork, rows: list[_Row], totals: list[Totals]) -> None:
    """Two rows share some of the lines that they have in common, and take the rest side by side.

    Both loops then mostly keep their lengths from tile to tile, so the CPU foresees where they end.
    """
    members: list[tuple[AnyRow, Totals]] = list(zip(rows, totals, strict=True))
    common = rows[0].lines & rows[1].lines
    unshared = Variable(common)
    for _ in span(0, least(count_ones(common), MOST_SHARED)):
        add_next_line(work, unshared, members)
    rests = [Variable(row.lines ^ common | unshared) for row in rows]
    for _ in span(0, count_ones(rests[0])):  # the other has as many
        for rest, member in zip(rests, members, strict=True):
            add_next_line(work, rest, [member])


def _masks(weight: Pairs, first: Value, last: Value) -> tuple[Value, Value]:
    """`lines` and `seconds` for each row of a row block, over two of its tiles."""

    def selectors(tile: Value) -> Value:
        narrow = (weight.selectors + tile * GROUP).read(ir.VectorType(I32, GROUP))
        return Value(builder().zext(narrow.llvm, ir.VectorType(I64, GROUP)))

    both = selectors(first) | selectors(last) << layout.DEPTH
    firsts, seconds = _chosen_bits(both), _chosen_bits(both >> 2)
    # Padding names column 0. Where the first value does too, adding moves its zero to column 1.
    seconds = seconds + (firsts & seconds)
    return firsts | seconds, seconds


def _chosen_bits(choices: Value) -> Value:
    """In every four bits, the one that the lower two of them number."""
    low = (choices & _EVERY_FOURTH) + _EVERY_FOURTH
    is_high = (choices >> 1 & _EVERY_FOURTH) * 15
    return low & (is_high ^ -1) | low << 2 & is_high
