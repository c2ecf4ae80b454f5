"""Many rows on the lists layout: several weight rows share one loop."""

from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import Any

import numpy as np

from ..frame.blocks import GROUP
from ..frame.operands import widened
from ..frame.panels import panel_kernel, panel_tiling
from ..frame.product import Tiling
from ..frame.tile_work import TileWork, Totals, rows_together
from ..images.product import image_kernel
from ..jit.control import span, when
from ..jit.target import Precision, Target
from ..jit.tracer import Pointer, Value
from ..simd.floats import Simd
from ..simd.table_lookup import planes_pay
from . import bfloat16_gemm, gemv, word_lookup
from .groups import each_group
from .layout import TALLEST, Lists, index_type, lists_record
from .lookahead import indices_for

BUNDLE = 4  # rows that share their columns in a block pattern, and so each load of a line
OVERFLOW = 1
NARROW = 2  # vectors: up to this many, each trip prefetches. A wider panel has no load to spare.
LONG_ROW = 10  # entries in a tile's row, from which it prefetches
FETCHED = 24  # entries that it then prefetches


def _grains(simd: Simd, bundle: int) -> int:
    """How many grains wide a panel is.

    Lines of 256 bytes are best. Narrower ones spend more on indices, and wider ones force shallow
    column blocks. With couples, three are the most that leave registers for four weight rows at
    once.
    """
    if simd.couples_any_columns:
        return 3 if bundle == 1 else 2
    if simd.target.registers == 32:
        return 4
    return 8 if bundle == 1 else 2  # a bundle's sums must all be in registers


def is_thin(target: Target) -> bool:
    return target.name == "avx512"


def most_leftover(simd: Simd, window: int | None, bundle: int) -> int:
    """How many rows past whole vectors are quicker to look up than to give a vector of their own.

    `window` is the depth, if that is fixed. A row costs a fifth to a quarter of a vector by words,
    about 0.4 otherwise with AVX-512, and three quarters by byte planes.
    """
    if gemv.shares_decoding(simd, window is not None):
        if bundle > 1 or not word_lookup.words_pay(simd):
            return 2
        return 4 if window == 64 else 3
    return 1 if window is not None and bundle == 1 and planes_pay(simd, window) else 0


def tiling(simd: Simd, n_in: int, depth: int, bundle: int, in_registers: bool) -> Tiling:
    """How to cut a product. If a column block fits `in_registers`, leftover rows use the gemv."""
    for_panels = gemv.lists_simd(simd, in_registers)
    grains = _grains(for_panels, bundle)
    looks_up = most_leftover(simd, depth if in_registers else None, bundle) > 0
    return replace(
        panel_tiling(lists_gemm, for_panels, n_in, grains, OVERFLOW, row_blocks=1),
        settings=(index_type(depth), bundle, depth if looks_up else None, in_registers),
        sums=TALLEST,
        spare=GROUP * depth if simd.precision.itemsize == 2 else 0,
        last_rows=gemv.tiling(simd, depth, in_registers) if looks_up else None,
    )


def lists_gemm(
    target: Target,
    precision: Precision,
    index: np.dtype,
    bundle: int,
    window: int | None,
    in_registers: bool,
    takes_images: bool = False,
) -> Callable[[Any], None]:
    """Make the kernel. Each run of `bundle` rows in a group must have the same columns, or none."""
    simd = Simd(target, precision)
    for_panels, ahead = gemv.lists_simd(simd, in_registers), simd.tuning.prefetch_entries

    def sweep(weight: Lists, work: TileWork) -> None:
        if work.simd.couples_any_columns:
            bfloat16_gemm.sweep(weight, work, bundle)
            return
        together = rows_together(work)
        for group in each_group(weight, work):
            stored, columns = weight.values + group.slot, weight.columns + group.slot
            values, counts = widened(simd, stored, group.slots, work.spare), group.counts
            indices = indices_for(simd, columns, together)
            for lane in span(0, GROUP, together):
                sums = indices.start_run(work, group, lane)
                if work.vectors > NARROW and simd.tuning.prefetches_for_panels:
                    fetch_share(stored, columns, counts[0], lane, together)
                totals = [Totals(work) for _ in range(together)]
                for i in span(lane, counts[lane] * GROUP, GROUP):
                    if work.vectors <= NARROW:
                        (stored + i + ahead // 2).prefetch()
                        (columns + i + ahead // 2).prefetch()
                    add_entries(work, totals, values + i, indices.offsets(i, work.line_bytes))
                # Added afterwards, so that the loop does not start by waiting for L2.
                for own, line in zip(totals, sums, strict=True):
                    own.add_to(line)

    def fetch_share(
        stored: Pointer, columns: Pointer, length: Value, lane: Value, rows: int
    ) -> None:
        """Before `rows` of a group are summed, fetch their share of a later group's slots."""
        with when(length > LONG_ROW - 1):
            later = lane * length + ahead
            (stored + later).prefetch(size=FETCHED * rows * precision.itemsize)
            (columns + later).prefetch()

    def add_entries(
        work: TileWork, totals: list[Totals], values: Pointer, offsets: Iterator[Value]
    ) -> None:
        line: list[Value] = []
        entries = zip(offsets, work.simd.splats(values, len(totals)), strict=True)
        for r, (offset, value) in enumerate(entries):
            if r % bundle == 0:
                line = work.line(offset)
            totals[r].add(value, line)

    widest = (_grains(for_panels, bundle) + OVERFLOW) * for_panels.per_lane
    layout = lists_record(precision.stored, index)
    if takes_images:
        return image_kernel(for_panels, layout, widest, sweep, stores_first=True)
    leftover = most_leftover(simd, window, bundle)
    last_rows = gemv.stage(simd, window, range(1, leftover + 1)) if leftover else None
    return panel_kernel(
        for_panels, layout, widest, sweep, last_rows, is_thin(target), stores_first=True
    )
