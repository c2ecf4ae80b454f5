"""From about eight rows on the bitmask layout: spread the weights out, and multiply densely.

A stretch of the whole slab is expanded into scratch space, which the dense tile then reads.
"""

from collections.abc import Callable
from typing import Any

from ..frame import bands
from ..frame.bands import Ahead, Stretch
from ..frame.operands import Call, Unit, clear, load_rows
from ..frame.product import Tiling, product_kernel
from ..frame.slabs import GROUP
from ..jit.pair_simd import fastest_simd
from ..jit.simd import Simd
from ..jit.target import Precision, Target
from ..jit.tracer import Value, Variable, least, span
from .layout import Bitmask, bitmask_record, mask_row
from .spreading import spread_row

STRETCH_BYTES = 1536  # of one row, so that a slab's stretch takes 24 kB
BATCH = 48
VALUES_AHEAD, MASKS_AHEAD = 4096, 2048  # bytes


def stretch_steps(simd: Simd, depth: int) -> int:
    return max(1, STRETCH_BYTES // simd.target.vector_bytes * simd.columns // depth)


def _stride(simd: Simd, depth: int) -> int:
    """A spread row's length, in sums. The further vector keeps rows out of each other's sets."""
    return stretch_steps(simd, depth) * depth // simd.per_lane + simd.lanes


def tiling(simd: Simd, depth: int) -> Tiling:
    return Tiling(
        recipe=spread,
        settings=(depth,),
        batch=BATCH,
        overflow=BATCH // 4,
        sums=bands.slab_sums(simd),
        spare=GROUP * _stride(simd, depth),
    )


def spread(target: Target, precision: Precision, depth: int) -> Callable[[Any], None]:
    simd = fastest_simd(target, precision)
    height, most_steps = bands.band_height(simd), stretch_steps(simd, depth)
    stride = _stride(simd, depth)

    def spread_stretch(weight: Bitmask, unit: Unit, first_tile: Value, steps: Value) -> None:
        done = Variable(weight.starts[first_tile])
        for step in span(0, steps):
            tile, left = first_tile + step, unit.spare + step * (depth // simd.per_lane)
            mask_row(weight, tile, 0, depth).prefetch(MASKS_AHEAD, GROUP * depth // 8, level=2)
            for top in span(0, GROUP, height):
                for r in range(height):
                    mask = mask_row(weight, tile, top + r, depth)
                    spread_row(simd, mask, depth, weight.values, done, left + (top + r) * stride)

    def next_values(weight: Bitmask, unit: Unit, first_tile: Value, steps: Value) -> Ahead:
        """As many values as this stretch has are fetched while it is multiplied."""
        start, end = weight.starts[first_tile], weight.starts[first_tile + steps]
        vectors = steps * (depth // simd.columns * GROUP // height)
        pace = (end - start) * precision.itemsize // (vectors * bands.count_tiles(simd, unit)) + 1
        return Ahead([weight.values + end], Variable(VALUES_AHEAD), pace)

    def multiply(simd: Simd, call: Call, weight: Bitmask, unit: Unit) -> None:
        for slab in span(unit.first_slab, unit.end_slab):
            clear(simd, unit.sums, unit.rows * bands.slab_sums(simd))
            for first in span(0, weight.steps, most_steps):
                tile, steps = slab * weight.steps + first, least(weight.steps - first, most_steps)
                spread_stretch(weight, unit, tile, steps)
                ahead = next_values(weight, unit, tile, steps)
                for band in span(0, GROUP // height):
                    top = unit.spare + band * (height * stride)
                    rows = [simd.held(top + r * stride) for r in range(height)]
                    stretch = Stretch(
                        band, rows, first * depth, steps * depth, ahead, is_unsearched=False
                    )
                    bands.add_stretch(simd, unit, stretch, unit.subnormals + weight.subnormals)
            bands.store_bands(simd, call, weight, unit, slab)

    return product_kernel(simd, bitmask_record(precision.stored), 1, load_rows, multiply)
