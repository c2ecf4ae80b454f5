"""A few rows on the bitmask layout: expand the weights in registers and multiply densely.

The weights stream through once for each batch of input rows. Each pair of a weight row and an
input row has a vector of partial sums in L1, whose lanes are added up at the end of the slab.
"""

from collections.abc import Callable
from typing import Any

from .. import machine
from .bitmask import Bitmask, bitmask_record, mask_row
from .operands import Call, Unit, clear, load_rows, store_slab
from .product import Tiling, product_kernel
from .simd import Simd
from .slabs import GROUP
from .target import Precision, Target
from .trace import Pointer, Value, Variable, count_ones, span, when

AHEAD = 4096  # bytes of values to prefetch ahead; the hardware alone falls short of the bandwidth


def tiling(simd: Simd, depth: int) -> Tiling:
    batch = min(32, machine.caches().l1 // 2 // (GROUP * simd.target.vector_bytes))
    return Tiling(expand, (depth,), 1, max(batch, 1), batch // 4, None, GROUP * simd.lanes, 0)


def expand(target: Target, precision: Precision, depth: int) -> Callable[[Any], None]:
    simd = Simd(target, precision)
    lanes = simd.lanes
    # The expanded weights, `together` rows by `across` vectors, fill about half the registers.
    together = target.registers // 8
    across = 3 if depth // lanes % 3 == 0 else min(4, depth // lanes)

    def expand_run(masks: Pointer, left: int, values: Pointer) -> tuple[list[Value], Pointer]:
        """`across` vectors of one row's weights, and the values that follow them."""
        vectors = []
        for bit in range(left, left + across * lanes, lanes):
            mask = (masks + bit // 8).bits(bit % 8 + lanes) >> bit % 8
            vectors.append(simd.expand(values, mask))
            values += count_ones(mask)
        return vectors, values

    def add_products(weights: list[list[Value]], x: Pointer, sums: Pointer) -> None:
        inputs = [simd.load(x + v * lanes) for v in range(across)]
        for r, vectors in enumerate(weights):
            total = simd.load(sums + r * lanes)
            for vector, part in zip(vectors, inputs, strict=True):
                total += vector * part
            simd.store(sums + r * lanes, total)

    def sum_slab(weight: Bitmask, unit: Unit, slab: Value, rows: Value | int) -> None:
        done = Variable(weight.starts[slab * weight.steps])
        for step in span(0, weight.steps):
            tile = slab * weight.steps + step
            mask_row(weight, tile, 0, depth).prefetch(AHEAD // 4, GROUP * depth // 8)
            for top in span(0, GROUP, together):
                masks = [mask_row(weight, tile, top + r, depth) for r in range(together)]
                cursors = [weight.values + done]
                cursors[0].prefetch(AHEAD, together * depth * precision.itemsize * 5 // 8)
                for mask in masks:
                    count = count_ones(mask.bits(depth))
                    cursors.append(cursors[-1] + count)
                    done += count
                for left in range(0, depth, across * lanes):
                    runs = [expand_run(masks[r], left, cursors[r]) for r in range(together)]
                    weights, cursors = [run[0] for run in runs], [run[1] for run in runs]
                    for row in span(0, rows):
                        x = unit.inputs + row * unit.line + step * depth + left
                        add_products(weights, x, unit.sums + (row * GROUP + top) * lanes)

    def multiply(simd: Simd, call: Call, weight: Bitmask, unit: Unit) -> None:
        for slab in span(unit.first_slab, unit.end_slab):
            clear(simd, unit.sums, unit.rows * (GROUP * lanes))
            with when(unit.rows.equals(1)):
                sum_slab(weight, unit, slab, 1)
            with when(unit.rows > 1):
                sum_slab(weight, unit, slab, unit.rows)
            for row in span(0, unit.rows):
                sums = unit.sums + row * (GROUP * lanes)
                for top in range(0, GROUP, lanes):
                    square = [simd.load(sums + (top + r) * lanes) for r in range(lanes)]
                    simd.store(sums + top, simd.totals(square))
                store_slab(simd, call, weight, slab, unit.first_row + row, sums)

    return product_kernel(simd, bitmask_record(precision.stored), 1, load_rows, multiply)
