"""A few rows on the bitmask layout: expand the weights in registers and multiply densely.

The weights stream through once for each batch of input rows. Each pair of a weight row and an
input row has a vector of partial sums in L1, whose lanes are added up at the end of the row block.
"""

import functools
from collections.abc import Callable
from typing import Any

from ....host.machine import Caches
from ..frame.blocks import GROUP
from ..frame.epilogue import store_row_block
from ..frame.operands import Call, Unit, clear, load_rows
from ..frame.product import Stage, Tiling, product_kernel
from ..jit.control import cases, span, when
from ..jit.instructions import count_ones
from ..jit.target import Precision, Target
from ..jit.tracer import CACHE_LINE, Pointer, Value, Variable
from ..simd.bfloat16_pairs import fastest_simd
from ..simd.floats import Simd
from .expand import expand_run
from .layout import Bitmask, bitmask_record, mask_row

MOST_HELD = 4  # rows of x that stay in registers; more gain too little for their code


def held_rows(simd: Simd, depth: int) -> int:
    """How many rows of x have a column block that fits half the registers. One is always held."""
    return max(1, min(MOST_HELD, simd.target.registers // 2 * simd.columns // depth))


def tiling(simd: Simd, caches: Caches, depth: int) -> Tiling:
    """How to cut a product: in batches whose partial sums stay within half of L1."""
    batch = min(32, caches.l1 // 2 // (GROUP * simd.target.vector_bytes))
    return Tiling(
        recipe=bitmask_gemv,
        settings=(depth,),
        batch=max(batch, 1),
        overflow=batch // 4,
        sums=GROUP * simd.lanes,
    )


def bitmask_gemv(target: Target, precision: Precision, depth: int) -> Callable[[Any], None]:
    simd = fastest_simd(target, precision)
    multiply = stage(simd, depth, held_rows(simd, depth))
    return product_kernel(simd, bitmask_record(precision.stored), 1, load_rows, multiply)


def stage(simd: Simd, depth: int, most_held: int = 1) -> Stage:
    """The code that multiplies a batch by a chunk. Up to `most_held` rows stay in registers."""
    target, precision, tuning = simd.target, simd.precision, simd.tuning
    lanes, columns = simd.lanes, simd.columns
    # The expanded weights, `together` rows by `across` vectors, fill about half the registers.
    together = target.registers // 8
    across = 3 if depth // columns % 3 == 0 else min(4, depth // columns)

    def expanded(weight: Bitmask, mask: Pointer, left: int, done: Variable) -> list[Value]:
        """`across` vectors of one row's weights, from column `left` of its column block."""
        vectors = []
        for v, vector in enumerate(expand_run(simd, mask, left, across, weight.values, done)):
            if (left + v * columns) * precision.itemsize % CACHE_LINE == 0:  # a burst would stall
                (weight.values + done).prefetch(tuning.prefetch_bytes, level=tuning.prefetch_level)
            vectors.append(vector)
        return vectors

    def add_products(simd: Simd, sums: Pointer, weights: list[Value], inputs: list[Value]) -> None:
        total = simd.load(sums)
        for vector, part in zip(weights, inputs, strict=True):
            total = simd.add_products(total, vector, part)
        simd.store(sums, total)

    def load_inputs(x: Pointer) -> list[Value]:
        return [simd.operand(x + v * columns) for v in range(across)]

    def hold_inputs(
        weight: Bitmask, unit: Unit, tile: Value, x: Pointer, done: Variable, rows: int
    ) -> None:
        """Multiply rows of x that stay in registers, using each weight as it is expanded."""
        lefts, unrolled = range(0, depth, across * columns), together if rows == 1 else 2
        inputs = [{at: load_inputs(x + unit.line * i + at) for at in lefts} for i in range(rows)]
        for top in span(0, GROUP, unrolled):
            for r in range(unrolled):
                mask = mask_row(weight, tile, top + r, depth)
                for left in lefts:
                    weights = expanded(weight, mask, left, done)
                    for i, own in enumerate(inputs):
                        sums = unit.sums + (top + i * GROUP + r) * lanes
                        add_products(simd, sums, weights, own[left])

    def several_rows(
        weight: Bitmask, unit: Unit, tile: Value, x: Pointer, done: Variable, simd: Simd = simd
    ) -> None:
        """Multiply several rows of x, each going past the weights, which stay in registers."""
        for top in span(0, GROUP, together):
            masks = [mask_row(weight, tile, top + r, depth) for r in range(together)]
            cursors = [done] * together
            # Rows take turns, so each needs its own place in the values.
            if across * columns < depth:
                for r in range(together - 1):
                    cursors[r] = Variable(done)
                    done += count_ones(masks[r].bits(depth))
            for left in range(0, depth, across * columns):
                weights = [expanded(weight, masks[r], left, cursors[r]) for r in range(together)]
                for row in span(0, unit.rows):
                    inputs = load_inputs(x + row * unit.line + left)
                    for r in range(together):
                        add_products(
                            simd, unit.sums + (row * GROUP + top + r) * lanes, weights[r], inputs
                        )

    def sum_row_block(
        weight: Bitmask, unit: Unit, row_block: Value, add_tile: Callable[..., None]
    ) -> None:
        done = Variable(weight.starts[row_block * weight.column_blocks])
        for column_block in span(0, weight.column_blocks):
            tile = row_block * weight.column_blocks + column_block
            mask_row(weight, tile, 0, depth).prefetch(
                tuning.prefetch_bytes // 4, GROUP * depth // 8, tuning.prefetch_level
            )
            add_tile(weight, unit, tile, simd.held(unit.inputs) + column_block * depth, done)

    def multiply(simd: Simd, call: Call, weight: Bitmask, unit: Unit) -> None:
        for row_block in span(unit.first_row_block, unit.end_row_block):
            clear(simd, unit.sums, unit.rows * (GROUP * lanes))
            for used in simd.ways(unit.subnormals + weight.subnormals):
                if used is not simd:
                    sum_row_block(
                        weight, unit, row_block, functools.partial(several_rows, simd=used)
                    )
                    continue
                for rows in cases(unit.rows, most_held):
                    sum_row_block(
                        weight, unit, row_block, functools.partial(hold_inputs, rows=rows)
                    )
                with when(unit.rows > most_held):
                    sum_row_block(weight, unit, row_block, several_rows)
            for row in span(0, unit.rows):
                sums = unit.sums + row * (GROUP * lanes)
                for top in range(0, GROUP, lanes):
                    square = [simd.load(sums + (top + r) * lanes) for r in range(lanes)]
                    simd.store(sums + top, simd.folded(square))
                store_row_block(simd, call, weight, row_block, unit.first_row + row, sums)

    return multiply
