"""Any number of rows on the window layout: a permute and a dot product for each window and line.

A *pass* multiplies one column block of a chunk by as many lines of x as the registers allow. The
lines stay in L1, and the chunk stays in L2 from one pass to the next.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any

from ....host.machine import Caches
from ..frame.blocks import ceil_div
from ..frame.interleaved_reads import share
from ..frame.operands import Call, Unit
from ..frame.product import Tiling, product_kernel
from ..int8 import interleaved_reads
from ..int8.column_blocks import steps_for
from ..int8.interleaved_reads import STREAMS, Stream
from ..int8.quantize_inputs import HEADER, SPARE
from ..int8.rescale_sums import Totals
from ..jit.control import cases, span, when
from ..jit.instructions import least, opaque
from ..jit.target import Precision, Target
from ..jit.tracer import Pointer, Value, Variable, raw
from ..simd.floats import Simd
from ..simd.int8 import byte_simd
from .layout import WINDOWS, Windows, lines_for, position_bytes

BATCH = 64  # rows that share a reading of the weights
CHUNK = 256  # weight rows in a chunk at most


def most_lines(target: Target, is_wide: bool) -> int:
    """How many lines a pass takes at most."""
    if target.registers == 32:
        return 16
    return 9 if is_wide else 11


def tiling(target: Target, caches: Caches, n_in: int, is_wide: bool) -> Tiling:
    """How to cut a product: in batches whose lines stay within half of L2."""
    form, lines, lanes = lines_for(target), most_lines(target, is_wide), byte_simd(target).lanes
    fitting = caches.l2 // 2 // max(n_in * form.planes, 1)
    widest = CHUNK + 2 * STREAMS * lanes  # a share of the streams is rounded up twice
    return Tiling(
        recipe=windows_gemm,
        settings=(is_wide,),
        grain=lines,
        batch=ceil_div(max(min(BATCH, fitting), 32), lines),
        row_blocks=CHUNK // lanes,
        line=form.scratch_for_a_row(steps_for(n_in)),
        sums=widest,
        spare=SPARE + widest,
    )


def windows_gemm(target: Target, precision: Precision, is_wide: bool) -> Callable[[Any], None]:
    simd, octets, form = Simd(target, precision), byte_simd(target), lines_for(target)
    most, codes_at = most_lines(target, is_wide), position_bytes(target, is_wide)
    window_bytes = codes_at + octets.size
    distance, level = simd.tuning.prefetch_bytes, simd.tuning.prefetch_level
    add_dots = octets.add_unsigned_dots if form.are_unsigned else octets.add_signed_dots
    load_positions: Any = octets.load_wide_positions if is_wide else octets.load_positions
    fetch: Any = octets.fetch_wide if is_wide else octets.fetch

    def add_window(
        weight: Windows, window: Value, line: Pointer, sums: Sequence[Variable], ahead: int
    ) -> None:
        content = weight.contents + window * window_bytes
        content.prefetch(ahead, window_bytes, level)
        positions, codes = load_positions(content), octets.load(content + codes_at)
        x = opaque(line + weight.places[window])
        for number, total in enumerate(sums):
            total.set(add_dots(total, fetch(x + (HEADER + number * form.stride), positions), codes))

    def run_pass(
        weight: Windows, unit: Unit, totals: Totals, column_block: Value, first: Value, lines: int
    ) -> None:
        line = form.of_column_block(unit, column_block)[1] + first * form.stride
        for row_block in span(unit.first_row_block, unit.end_row_block):
            tile = column_block * weight.row_blocks + row_block
            sums = [Variable(octets.zero) for _ in range(lines)]
            for window in span(weight.starts[tile], weight.starts[tile + 1]):
                add_window(weight, window, line, sums, distance)
            by_line = [[total] for total in sums]
            totals.add(form, line, first, by_line, column_block, row_block * simd.lanes, simd.lanes)

    def multiply_chunk(call: Call, weight: Windows, unit: Unit) -> None:
        left = unit.first_row_block * simd.lanes
        width = (unit.end_row_block - unit.first_row_block) * simd.lanes
        totals = Totals(simd, call, weight, unit, left, width, unit.spare + SPARE)
        for column_block in span(0, weight.column_blocks):
            count = form.of_column_block(unit, column_block)[0][0]
            passes = (count + (most - 1)) // most
            for number in span(0, passes):  # of equal size: a small one is bound by latency
                first = count * number // passes
                for lines in cases(count * (number + 1) // passes - first, most):
                    run_pass(weight, unit, totals, column_block, first, lines)
        totals.finish()

    def run_abreast(
        weight: Windows,
        line: Pointer,
        runs: Sequence[Stream],
        column_block: Value,
        at: Value,
        lines: int,
    ) -> None:
        """A tile of each stream: together as far as the shortest goes, and then one by one."""
        tiles = [
            column_block * weight.row_blocks + least(run.first + at, weight.row_blocks - 1)
            for run in runs
        ]
        firsts = [weight.starts[tile] for tile in tiles]
        ends = [weight.starts[tile + 1] for tile in tiles]
        shared = functools.reduce(least, map(Value.__sub__, ends, firsts))
        sums = [[Variable(octets.zero) for _ in range(lines)] for _ in runs]
        for window in span(0, shared):
            for first, own in zip(firsts, sums, strict=True):
                add_window(weight, first + window, line, own, distance // STREAMS)
        for run, first, end, own in zip(runs, firsts, ends, sums, strict=True):
            with when(run.first + at < run.end):
                for window in span(first + shared, end):
                    add_window(weight, window, line, own, distance // STREAMS)
                by_line, top = [[total] for total in own], (run.first + at) * simd.lanes
                run.totals.add(form, line, Value(raw(0)), by_line, column_block, top, simd.lanes)

    def multiply_streams(call: Call, weight: Windows, unit: Unit) -> None:
        first, end = share(weight, unit)
        runs = interleaved_reads.open_streams(
            simd, call, weight, unit, first, end - first, simd.lanes
        )
        for column_block in span(0, weight.column_blocks):
            count, line = form.of_column_block(unit, column_block)
            for lines in cases(count[0], interleaved_reads.MOST_LINES):
                for at in span(0, end - first):
                    run_abreast(weight, line, runs, column_block, at, lines)
        for run in runs:
            run.totals.finish()

    def multiply(simd: Simd, call: Call, weight: Windows, unit: Unit) -> None:
        for is_lone in interleaved_reads.by_row_count(target, unit):
            (multiply_streams if is_lone else multiply_chunk)(call, weight, unit)

    return product_kernel(simd, WINDOWS, most, form.load, multiply)
