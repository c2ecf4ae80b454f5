"""Many rows on the pairs layout: every weight row's loop has the same length."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

from ....host.machine import Caches
from ..frame.blocks import GROUP
from ..frame.columns import operands
from ..frame.operands import widened
from ..frame.panels import chunk_size, panel_kernel, panel_tiling
from ..frame.product import Tiling
from ..frame.tile_work import TileWork, Totals, rows_together
from ..images.product import image_kernel
from ..jit.control import span
from ..jit.instructions import opaque
from ..jit.target import Precision, Target
from ..jit.tracer import I16, Pointer, Value, Variable, bit_field
from ..simd.bfloat16_pairs import coupling_simd
from ..simd.floats import Simd
from . import gemv
from .bfloat16_gemv import couple_up
from .layout import TILE, Pairs, pairs_record

VECTORS = 8
OVERFLOW = 2


def most_leftover(simd: Simd) -> int:
    return simd.lanes // 2


def tiling(simd: Simd, caches: Caches, n_in: int) -> Tiling:
    row_blocks = chunk_size(simd, caches, VECTORS)
    for_panels = coupling_simd(simd.target, simd.precision)
    grains, overflow = VECTORS // for_panels.per_lane, OVERFLOW // for_panels.per_lane
    usual = panel_tiling(pairs_gemm, for_panels, n_in, grains, overflow, row_blocks)
    return replace(usual, spare=TILE, last_rows=gemv.tiling(simd))


def pairs_gemm(
    target: Target, precision: Precision, takes_images: bool = False
) -> Callable[[Any], None]:
    simd, for_panels = Simd(target, precision), coupling_simd(target, precision)

    def sweep(weight: Pairs, work: TileWork) -> None:
        stored = weight.values + work.tile * TILE
        if not work.simd.couples_any_columns:
            _add_tile(weight, work, widened(simd, stored, TILE, work.spare), _add_entries)
            return
        values = work.spare.to(I16)
        for i in range(0, TILE, 2 * GROUP):
            (values + i).write(couple_up(stored + i))
        for way in work.simd.ways(work.subnormals + weight.subnormals):
            _add_tile(weight, work._replace(simd=way), values, _add_couples)

    layout, widest = pairs_record(precision.stored), VECTORS + OVERFLOW
    if takes_images:
        return image_kernel(for_panels, layout, widest, sweep)
    last_rows = gemv.stage(simd, most_leftover(simd))
    return panel_kernel(for_panels, layout, widest, sweep, last_rows)


_AddFour = Callable[[TileWork, list[Totals], Pointer, list[Variable]], None]


def _add_tile(weight: Pairs, work: TileWork, values: Pointer, add_four: _AddFour) -> None:
    """Add a tile's products, four columns at a time. `values` are its own, ready to broadcast."""
    # Each row's selector takes a general register.
    together, width, per_lane = min(rows_together(work), 8), work.width, work.simd.per_lane
    later = _tile_to_fetch(weight, work)
    (weight.selectors + later * GROUP).prefetch()
    share = TILE // GROUP
    for top in span(0, GROUP, together):
        ahead = weight.values + later * TILE + top * share
        ahead.prefetch(size=together * share * work.simd.precision.itemsize)
        sums = [work.sums + (top + r) * width for r in range(together)]
        totals = [Totals(work).load(own) for own in sums]
        selectors = [
            Variable(weight.selectors[work.tile * GROUP + top + r]) for r in range(together)
        ]
        for left in span(0, work.columns, 4):
            # Opaque, or LLVM would index by `left`, and spend an addition on each entry's offset.
            four = work._replace(lines=opaque(work.lines + left * (width // per_lane)))
            add_four(four, totals, values + left * (GROUP // 2) + top * per_lane, selectors)
            for selector in selectors:
                selector.set(selector >> 4)
        for own, target in zip(totals, sums, strict=True):
            own.store(target)


def _tile_to_fetch(weight: Pairs, work: TileWork) -> Value:
    """The tile to prefetch, since the hardware cannot predict their order.

    The very next is in the row block below, and this row block's next one is a whole chunk away.
    """
    return work.tile + (1 if work.simd.tuning.prefetches_for_panels else weight.column_blocks)


def _add_entries(
    four: TileWork, totals: list[Totals], values: Pointer, selectors: list[Variable]
) -> None:
    for j in range(2):
        for r, value in enumerate(four.simd.splats(values + j * GROUP, len(totals))):
            totals[r].add(value, four.line(bit_field(selectors[r], 2 * j, 2, four.line_bytes)))


def _add_couples(
    four: TileWork, totals: list[Totals], values: Pointer, selectors: list[Variable]
) -> None:
    """A row's two values share one bfloat16 dot product."""
    for r, own in enumerate(totals):
        offsets = [bit_field(selectors[r], 2 * j, 2, four.line_bytes // 2) for j in range(2)]
        first, second = (four.lines.moved(offset) for offset in offsets)
        line = list(operands(four.simd, first, second, four.vectors))
        own.add(four.simd.splat_operand(values + 2 * r), line)
