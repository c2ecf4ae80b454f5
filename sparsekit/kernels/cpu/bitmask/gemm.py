"""Many rows on the bitmask layout: walk the set bits of each mask.

With AVX-512, several weight rows walk together, in the register tiles of `tiles.py`.
"""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

from ....host.machine import Caches
from ..frame.blocks import GROUP
from ..frame.operands import widened
from ..frame.panels import chunk_size, panel_kernel, panel_tiling, vectors_in_l1
from ..frame.product import Tiling
from ..frame.tile_work import TileWork, Totals
from ..frame.tiles import tiles_of_group
from ..images.product import image_kernel
from ..jit.control import span
from ..jit.instructions import choose, count_ones, lowest_one
from ..jit.target import Precision, Target
from ..jit.tracer import Pointer, Value, Variable
from ..simd.bfloat16_pairs import fastest_simd
from ..simd.floats import Simd
from . import gemv, tiles
from .layout import Bitmask, bitmask_record, mask_row

VECTORS = 8  # two FMA units with a latency of four cycles need eight independent sums
OVERFLOW = 2
NARROW = 5  # up to this many vectors, two sets of sums take turns


def fitting_depth(simd: Simd, caches: Caches) -> int:
    """The deepest column block whose lines fit L1."""
    lines = vectors_in_l1(simd, caches) // VECTORS
    return max(32, min(64, lines // 16 * 16)) * simd.per_lane


def tiling(simd: Simd, caches: Caches, n_in: int, depth: int) -> Tiling:
    row_blocks = chunk_size(simd, caches, VECTORS)
    usual = panel_tiling(bitmask_gemm, simd, n_in, VECTORS, OVERFLOW, row_blocks)
    last_rows = gemv.tiling(simd, caches, depth)
    return replace(usual, settings=(depth,), spare=GROUP * depth, last_rows=last_rows)


def bitmask_gemm(
    target: Target, precision: Precision, depth: int, takes_images: bool = False
) -> Callable[[Any], None]:
    simd = fastest_simd(target, precision)

    def sweep(weight: Bitmask, work: TileWork) -> None:
        start = weight.starts[work.tile]
        values = weight.values + start
        if not tiles.spreads_weights(work):
            values = widened(simd, values, weight.starts[work.tile + 1] - start, work.spare)
        done, ahead = Variable(0), _prefetch_below(weight, work.tile, depth)

        def add_rows(work: TileWork, top: Value, height: int) -> None:
            """Add the products of `height` of the row block's rows, from `top` on."""
            rows, sums = [], work.sums + top * work.width
            for r in range(height):
                (ahead + done).prefetch(size=depth * precision.itemsize * 5 // 8)
                mask = mask_row(weight, work.tile, top + r, depth)
                rows.append(tiles.read_row(work, mask, depth, values, done, work.spare + r * depth))
            if tiles.is_tiled(simd, work.vectors):
                tiles.add_rows(work, rows, sums)
            else:
                _walk_row(simd, work, rows[0].lines, rows[0].weights, sums)

        for way in simd.ways(work.subnormals + weight.subnormals):
            height = tiles.tile_height(simd, work.vectors) if way is simd else 1
            for top, count in tiles_of_group(height):
                add_rows(work._replace(simd=way), top, count)

    layout, widest = bitmask_record(precision.stored), VECTORS + OVERFLOW
    if takes_images:
        return image_kernel(simd, layout, widest, sweep)
    return panel_kernel(simd, layout, widest, sweep, gemv.stage(simd, depth))


def _prefetch_below(weight: Bitmask, tile: Value, depth: int) -> Pointer:
    """Fetch the next tile's masks, and return where its values are.

    It is in the row block below, too far away for the hardware to foresee.
    """
    below = tile + weight.column_blocks
    below = choose(below < weight.row_blocks * weight.column_blocks, below, tile)
    mask_row(weight, below, 0, depth).prefetch(size=GROUP * depth // 8 + 1)
    (weight.starts + below + weight.column_blocks).prefetch()
    return weight.values + weight.starts[below]


def _walk_row(simd: Simd, work: TileWork, bits: Value, values: Pointer, sums: Pointer) -> None:
    mask, count = Variable(bits), count_ones(bits)
    chains, first = [Totals(work).load(sums)], count & 0
    if work.vectors <= NARROW:
        # Too few sums to hide the latency: take two non-zeros a trip, and an odd one beforehand.
        chains, first = [*chains, Totals(work)], count & 1
        line = work.line(choose(first > 0, lowest_one(mask), 0) * work.line_bytes)
        chains[1].add(choose(first > 0, simd.splat(values), 0), line)
        mask.set(mask & mask - first)
    for i in span(first, count, len(chains)):
        for offset, totals in enumerate(chains):
            totals.add(
                simd.splat(values + i + offset), work.line(lowest_one(mask) * work.line_bytes)
            )
            mask.set(mask & mask - 1)
    for other in chains[1:]:
        for total, more in zip(chains[0].vectors, other.vectors, strict=True):
            total += more
    chains[0].store(sums)
