"""Any number of rows on the window layout: a permute and a dot product for each window and line.

A *pass* takes as many lines as there are registers for past one step of a block of slabs. The
lines stay in L1, and the block stays in L2 from one pass to the next.
"""

from collections.abc import Callable
from typing import Any

from ...host.machine import Caches
from ..frame.operands import Call, Unit
from ..frame.product import Tiling, product_kernel
from ..frame.slabs import ceil_div
from ..int8.lines import HEADER, SPARE
from ..int8.steps import steps_for
from ..int8.totals import Totals
from ..jit.byte_simd import byte_simd
from ..jit.simd import Simd
from ..jit.target import Precision, Target
from ..jit.tracer import Value, Variable, cases, opaque, span
from .layout import WINDOWS, Windows, lines_for, position_bytes

AHEAD = 4096  # bytes to prefetch ahead; the hardware alone falls short of the bandwidth
BATCH = 64  # rows that share a reading of the weights
BLOCK = 256  # weight rows in a block at most


def most_lines(target: Target) -> int:
    """How many lines a pass takes at most."""
    return 16 if target.registers == 32 else 11


def tiling(target: Target, caches: Caches, n_in: int) -> Tiling:
    """How to cut a product: in batches whose lines stay within half of L2."""
    form, lines = lines_for(target), most_lines(target)
    fitting = caches.l2 // 2 // max(n_in * form.planes, 1)
    return Tiling(
        recipe=multiply_windows,
        grain=lines,
        batch=ceil_div(max(min(BATCH, fitting), 32), lines),
        slabs=BLOCK // byte_simd(target).lanes,
        line=form.scratch_for_a_row(steps_for(n_in)),
        sums=BLOCK,
        spare=SPARE + BLOCK,
    )


def multiply_windows(target: Target, precision: Precision) -> Callable[[Any], None]:
    simd, octets, form = Simd(target, precision), byte_simd(target), lines_for(target)
    most, codes_at = most_lines(target), position_bytes(target)
    window_bytes = codes_at + octets.size
    add_dots = octets.add_unsigned_dots if form.are_unsigned else octets.add_signed_dots

    def run_pass(
        weight: Windows, unit: Unit, totals: Totals, step: Value, first: Value, lines: int
    ) -> None:
        line = form.of_step(unit, step)[1] + first * form.stride
        for slab in span(unit.first_slab, unit.end_slab):
            tile = step * weight.slabs + slab
            sums = [Variable(octets.zero) for _ in range(lines)]
            for window in span(weight.starts[tile], weight.starts[tile + 1]):
                content = weight.contents + window * window_bytes
                content.prefetch(AHEAD, window_bytes)
                positions, codes = octets.load_positions(content), octets.load(content + codes_at)
                x = opaque(line + weight.places[window])
                for number, total in enumerate(sums):
                    inputs = octets.fetch(x + (HEADER + number * form.stride), positions)
                    total.set(add_dots(total, inputs, codes))
            by_line = [[total] for total in sums]
            totals.add(form, line, first, by_line, step, slab * simd.lanes, simd.lanes)

    def multiply(simd: Simd, call: Call, weight: Windows, unit: Unit) -> None:
        left, width = unit.first_slab * simd.lanes, (unit.end_slab - unit.first_slab) * simd.lanes
        totals = Totals(simd, call, weight, unit, left, width, unit.spare + SPARE)
        for step in span(0, weight.steps):
            count = form.of_step(unit, step)[0][0]
            passes = (count + (most - 1)) // most
            for number in span(0, passes):  # even ones, since a thin pass would wait on its sums
                first = count * number // passes
                for lines in cases(count * (number + 1) // passes - first, most):
                    run_pass(weight, unit, totals, step, first, lines)
        totals.finish()

    return product_kernel(simd, WINDOWS, most, form.load, multiply)
