"""Many rows on the bitmask layout: walk the set bits of each mask."""

from collections.abc import Callable
from typing import Any

from ...host.machine import Caches
from ..frame.operands import widened
from ..frame.panels import Step, Totals, block_slabs, fitting_vectors, panel_kernel
from ..frame.product import Tiling
from ..frame.slabs import GROUP
from ..jit.simd import Simd
from ..jit.target import Precision, Target
from ..jit.tracer import Pointer, Value, Variable, choose, count_ones, lowest_one, span
from .layout import Bitmask, bitmask_record, mask_row

VECTORS = 8  # two FMA units with a latency of four cycles need eight independent sums
OVERFLOW = 2
NARROW = 5  # up to this many vectors, two sets of sums take turns


def fitting_depth(target: Target, caches: Caches) -> int:
    """The deepest step whose lines leave a quarter of L1 to the weights and sums."""
    lines = caches.l1 * 3 // 4 // (VECTORS * target.vector_bytes)
    return max(32, min(64, lines // 16 * 16))


def tiling(simd: Simd, caches: Caches, n_in: int, depth: int) -> Tiling:
    slabs = block_slabs(simd, caches, VECTORS, GROUP)
    batch = fitting_vectors(simd, n_in, VECTORS)
    overflow = OVERFLOW if batch == VECTORS else 0
    return Tiling(
        recipe=walk,
        settings=(depth,),
        grain=simd.lanes,
        batch=batch,
        overflow=overflow,
        slabs=slabs,
        sums=slabs * GROUP,
        spare=GROUP * depth,
    )


def walk(target: Target, precision: Precision, depth: int) -> Callable[[Any], None]:
    simd = Simd(target, precision)

    def sweep(weight: Bitmask, step: Step) -> None:
        start = weight.starts[step.tile]
        count = weight.starts[step.tile + 1] - start
        values = widened(simd, weight.values + start, count, step.spare)
        # The next tile is in the slab below, too far away for the hardware to foresee.
        below = step.tile + weight.steps
        below = choose(below < weight.slabs * weight.steps, below, step.tile)
        ahead = weight.values + weight.starts[below]
        mask_row(weight, below, 0, depth).prefetch(size=GROUP * depth // 8 + 1)
        (weight.starts + below + weight.steps).prefetch()
        done = Variable(0)
        for row in span(0, GROUP):
            (ahead + done).prefetch(size=depth * precision.itemsize * 5 // 8)
            mask = mask_row(weight, step.tile, row, depth).bits(depth)
            _walk_row(simd, step, mask, values + done, step.sums + row * step.width)
            done += count_ones(mask)

    return panel_kernel(simd, bitmask_record(precision.stored), VECTORS + OVERFLOW, sweep)


def _walk_row(simd: Simd, step: Step, bits: Value, values: Pointer, sums: Pointer) -> None:
    mask, count = Variable(bits), count_ones(bits)
    chains, first = [Totals(step).load(sums)], count & 0
    if step.vectors <= NARROW:
        # Too few sums to hide the latency: take two non-zeros a trip, and an odd one beforehand.
        chains, first = [*chains, Totals(step)], count & 1
        line = step.line(choose(first > 0, lowest_one(mask), 0) * step.line_bytes)
        chains[1].add(choose(first > 0, simd.splat(values), 0), line)
        mask.set(mask & mask - first)
    for i in span(first, count, len(chains)):
        for offset, totals in enumerate(chains):
            totals.add(
                simd.splat(values + i + offset), step.line(lowest_one(mask) * step.line_bytes)
            )
            mask.set(mask & mask - 1)
    for other in chains[1:]:
        for total, more in zip(chains[0].vectors, other.vectors, strict=True):
            total += more
    chains[0].store(sums)
