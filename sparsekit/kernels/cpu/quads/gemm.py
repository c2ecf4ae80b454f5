"""Any number of rows on the quad layouts: a register tile of lines by vectors of weight rows.

A *pass* takes a few lines past one tile of weights. Under a bitmask, the first pass expands the
weights in registers, and leaves a dense copy in cache if other passes follow.
"""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from ....host.machine import Caches
from ..frame.blocks import ceil_div
from ..frame.interleaved_reads import share
from ..frame.operands import Call, Unit
from ..frame.product import Tiling, product_kernel
from ..int8 import interleaved_reads
from ..int8.column_blocks import DEEPEST, steps_for
from ..int8.interleaved_reads import STREAMS, Stream
from ..int8.quantize_inputs import HEADER, SPARE, Lines
from ..int8.rescale_sums import Totals
from ..jit.control import cases, each_way, span, when
from ..jit.instructions import choose, least
from ..jit.target import Precision, Target
from ..jit.tracer import CACHE_LINE, I8, Pointer, Value, Variable, raw
from ..simd.floats import Simd
from ..simd.int8 import QUAD, byte_simd
from .layout import QUADS, Quads

BATCH = 128  # rows that share a reading of the weights


class Shape(NamedTuple):
    """A register tile."""

    lines: int
    vectors: int
    height: int  # in weight rows


def shape_for(target: Target) -> Shape:
    """As many sums as leave registers for the weights, a quad of x, and what a product needs."""
    simd = byte_simd(target)
    vectors = target.registers // 8
    lines = 6 if simd.has_vnni else 5 if target.registers == 32 else 4
    return Shape(lines, vectors, vectors * simd.lanes)


def lines_for(target: Target) -> Lines:
    return Lines(are_unsigned=byte_simd(target).has_vnni)


def tiling(target: Target, caches: Caches, n_in: int, keeps_zeros: bool) -> Tiling:
    """How to cut a product: in batches whose lines stay within half of L2."""
    shape = shape_for(target)
    batch = ceil_div(max(min(BATCH, caches.l2 // 2 // max(n_in, 1)), 32), shape.lines)
    return Tiling(
        recipe=quads_gemm,
        settings=(keeps_zeros,),
        grain=shape.lines,
        batch=batch,
        line=lines_for(target).scratch_for_a_row(steps_for(n_in)),
        sums=shape.height,  # a lone row has a whole grain's, which is enough for its streams
        spare=SPARE + shape.height * (STREAMS if keeps_zeros else 1 + DEEPEST // 4),
    )


def quads_gemm(target: Target, precision: Precision, keeps_zeros: bool) -> Callable[[Any], None]:
    simd, octets = Simd(target, precision), byte_simd(target)
    shape, form = shape_for(target), lines_for(target)
    quad_bytes = shape.height * QUAD  # one quad of each row of a row block
    places = range(0, quad_bytes, octets.size)
    distance, level = simd.tuning.prefetch_bytes, simd.tuning.prefetch_level
    most_bypassing = interleaved_reads.MOST_LINES if simd.tuning.bypassing_bytes else 0  # lines

    def add_dots(sums: Value, x: Value, weights: Value, lines: int) -> Value:
        if form.are_unsigned:
            return octets.add_unsigned_dots(sums, x, weights)
        left, right = (weights, x) if lines > shape.vectors else (x, weights)
        return octets.add_signed_dots(sums, left, right)

    def multiply_tile(
        weight: Quads, unit: Unit, totals: Totals, row_block: Value, column_block: Value
    ) -> None:
        count_at, first_line = form.of_column_block(unit, column_block)
        count, first_quad = count_at[0], column_block * weight.depth >> 2
        quads = least(weight.quads - first_quad, weight.depth >> 2)
        tile = row_block * weight.column_blocks + column_block
        start, end = weight.starts[tile], weight.starts[tile + 1]
        masks = weight.masks + (row_block * weight.quads + first_quad) * (quad_bytes // 8)
        copy = (unit.spare + (SPARE + shape.height)).to(I8)

        # A lone pass prefetches just ahead of itself. Several share out the next tile, so that
        # reading and multiplying overlap throughout.
        passes = (count + (shape.lines - 1)) // shape.lines
        bypasses = (unit.bypasses > 0) & (count < most_bypassing + 1)
        lead = choose(bypasses, Value(raw(simd.tuning.bypassing_bytes)), distance)
        ahead = Variable(choose(passes > 1, end, start + lead))
        masks_ahead = Variable(choose(passes > 1, quads * (quad_bytes // 8), lead >> 2) * 16)
        pace = (end - start) // (passes * quads) + 1
        masks_pace = Value(passes.llvm.type(quad_bytes * 2)) // passes + 1

        def prefetch(lines: int, level: int) -> None:
            size = max(quad_bytes // (2 if lines == shape.lines else 1), CACHE_LINE)
            (weight.values + ahead).prefetch(0, size, level)
            if not keeps_zeros:
                (masks + (masks_ahead >> 4)).prefetch(level=level)
            ahead.set(ahead + pace)
            masks_ahead.set(masks_ahead + masks_pace)

        def run_pass(first: Value, lines: int, read: Callable[[Value], list[Value]]) -> None:
            line = first_line + first * form.stride
            with when(column_block.equals(0)):
                totals.prefetch(first, lines, shape.height)
            sums = [[Variable(octets.zero) for _ in places] for _ in range(lines)]
            for is_bypassing in each_way(lines <= most_bypassing, bypasses):
                for quad in span(0, quads):
                    prefetch(lines, 0 if is_bypassing else level)
                    weights = read(quad)
                    for number, row in enumerate(sums):
                        x = octets.splat_quad(line + quad * QUAD + (HEADER + number * form.stride))
                        for total, vector in zip(row, weights, strict=True):
                            total.set(add_dots(total, x, vector, lines))
            totals.add(
                form, line, first, sums, column_block, row_block * shape.height, shape.height
            )

        def dense_passes(codes: Pointer, first_number: int) -> None:
            def read(quad: Value) -> list[Value]:
                return [octets.load(codes + quad * quad_bytes + place) for place in places]

            for first in span(first_number, count, shape.lines):
                for lines in cases(least(count - first, shape.lines), shape.lines):
                    run_pass(first, lines, read)

        if keeps_zeros:
            dense_passes(weight.values + start, 0)
            return
        done = Variable(start)

        def expand(quad: Value) -> list[Value]:
            mask = masks + quad * (quad_bytes // 8)
            return [octets.expand(weight.values, mask + place // 8, done) for place in places]

        def expand_and_keep(quad: Value) -> list[Value]:
            weights = expand(quad)
            for place, vector in zip(places, weights, strict=True):
                (copy + quad * quad_bytes + place).write(vector)
            return weights

        for lines in cases(count, shape.lines):
            run_pass(count * 0, lines, expand)
        with when(count > shape.lines):
            run_pass(count * 0, shape.lines, expand_and_keep)
            dense_passes(copy, shape.lines)

    def multiply_chunk(call: Call, weight: Quads, unit: Unit) -> None:
        for row_block in span(unit.first_row_block, unit.end_row_block):
            left, bias = row_block * shape.height, unit.spare + SPARE
            totals = Totals(simd, call, weight, unit, left, weight.height, bias)
            for column_block in span(0, weight.column_blocks):
                multiply_tile(weight, unit, totals, row_block, column_block)
            totals.finish()

    def run_abreast(
        weight: Quads, unit: Unit, runs: Sequence[Stream], column_block: Value, lines: int
    ) -> None:
        """A dense tile of each of these streams."""
        line = form.of_column_block(unit, column_block)[1]
        row_blocks = [least(run.first, weight.row_blocks - 1) for run in runs]
        tiles = [
            weight.values + weight.starts[row_block * weight.column_blocks + column_block]
            for row_block in row_blocks
        ]
        sums = [[[Variable(octets.zero) for _ in places] for _ in range(lines)] for _ in runs]
        quads = least(weight.quads - (column_block * weight.depth >> 2), weight.depth >> 2)
        for bypasses in each_way(most_bypassing > 0, unit.bypasses > 0):
            lead = (simd.tuning.bypassing_bytes if bypasses else distance) // STREAMS
            for quad in span(0, quads):
                starts = (line + quad * QUAD + (HEADER + i * form.stride) for i in range(lines))
                inputs = [octets.splat_quad(start) for start in starts]
                for tile, own in zip(tiles, sums, strict=True):
                    codes = tile + quad * quad_bytes
                    codes.prefetch(lead, quad_bytes, 0 if bypasses else level)
                    for x, row in zip(inputs, own, strict=True):
                        for total, place in zip(row, places, strict=True):
                            total.set(add_dots(total, x, octets.load(codes + place), lines))
        for run, own in zip(runs, sums, strict=True):
            with when(run.first < run.end):
                top = run.first * shape.height
                run.totals.add(form, line, Value(raw(0)), own, column_block, top, shape.height)

    def multiply_streams(call: Call, weight: Quads, unit: Unit) -> None:
        one = Value(raw(1))
        for place in span(*share(weight, unit)):
            runs = interleaved_reads.open_streams(
                simd, call, weight, unit, place, one, shape.height
            )
            for column_block in span(0, weight.column_blocks):
                count = form.of_column_block(unit, column_block)[0]
                for lines in cases(count[0], interleaved_reads.MOST_LINES):
                    fitting = STREAMS // lines  # streams whose sums the registers hold
                    for first in range(0, STREAMS, fitting):
                        run_abreast(
                            weight, unit, runs[first : first + fitting], column_block, lines
                        )
            for run in runs:
                run.totals.finish()

    def multiply(simd: Simd, call: Call, weight: Quads, unit: Unit) -> None:
        # Expanding a bitmask by tables is slower than memory, so it has no use for streams.
        for is_lone in interleaved_reads.by_row_count(target, unit) if keeps_zeros else [False]:
            (multiply_streams if is_lone else multiply_chunk)(call, weight, unit)

    return product_kernel(simd, QUADS, shape.lines, form.load, multiply)
