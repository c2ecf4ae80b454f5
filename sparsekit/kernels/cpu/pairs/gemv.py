"""A few rows on the pairs layout: each lane sums one weight row, and picks one input of four."""

from collections.abc import Callable
from typing import Any

from ..frame import interleaved_reads
from ..frame.blocks import GROUP
from ..frame.epilogue import store_row_block
from ..frame.operands import Call, Unit, load_rows
from ..frame.product import Stage, Tiling, product_kernel
from ..jit.control import cases, each_way, span, when
from ..jit.instructions import least
from ..jit.target import Precision, Target
from ..jit.tracer import Pointer, Value, Variable
from ..simd.bfloat16_pairs import fastest_simd
from ..simd.floats import Simd
from . import bfloat16_gemv
from .layout import DEPTH, TILE, Pairs, pairs_record

BATCH = 8  # each row takes a vector register for its sum, and a general one for its address
ONE_PASS = 8  # vectors of sums, at most
TURN = 16  # columns that one stream reads before the next does
FEWEST_STREAMED = 16  # row blocks: with fewer, too much of the work may be the last one's repeats


def _batch(simd: Simd) -> int:
    return bfloat16_gemv.BATCH if simd.per_lane > 1 else BATCH


def tiling(simd: Simd) -> Tiling:
    return Tiling(recipe=pairs_gemv, batch=_batch(simd), sums=interleaved_reads.STREAMS * GROUP)


def pairs_gemv(target: Target, precision: Precision) -> Callable[[Any], None]:
    simd = fastest_simd(target, precision)
    multiply = stage(simd, _batch(simd), interleaved_reads.streams_floats(target))
    return product_kernel(simd, pairs_record(precision.stored), 1, load_rows, multiply)


def stage(simd: Simd, most_rows: int, streams_lone_row: bool = False) -> Stage:
    """The code that multiplies a batch of `most_rows` or fewer by a chunk of row blocks."""
    lanes, precision, tuning = simd.lanes, simd.precision, simd.tuning

    def sum_rows(
        weight: Pairs, unit: Unit, row_block: Value, top: Value, rows: int, vectors: int
    ) -> None:
        """Sum as many of the row block's rows as `vectors` vectors hold."""
        chains = 2 if rows * vectors <= 4 else 1  # a second set of sums hides FMA latency
        tops = [top + v * lanes for v in range(vectors)]
        totals = [[[Variable(simd.zero) for _ in range(chains)] for _ in tops] for _ in range(rows)]
        for column_block in span(0, weight.column_blocks):
            tile = row_block * weight.column_blocks + column_block
            words = weight.selectors + tile * GROUP
            words.prefetch(tuning.prefetch_bytes // 4, level=tuning.prefetch_level)
            selectors = [Variable(simd.load_words(words + each)) for each in tops]
            for four in span(0, DEPTH // 4):
                values = weight.values + tile * TILE + four * (2 * GROUP)
                (values + top).prefetch(
                    tuning.prefetch_bytes, 2 * GROUP * precision.itemsize, tuning.prefetch_level
                )
                x = unit.inputs + column_block * DEPTH + four * 4
                for v, choices in enumerate(selectors):
                    sums = [own[v] for own in totals]
                    add_pair(values + tops[v], choices, x, unit.line, sums)
                    choices.set(choices >> 4)
        for row, own in enumerate(totals):
            for each, chained in zip(tops, own, strict=True):
                simd.store(unit.sums + row * GROUP + each, sum(chained[1:], chained[0]))

    def add_pair(
        values: Pointer,
        selectors: Value,
        x: Pointer,
        line: Value | int,
        totals: list[list[Variable]],
    ) -> None:
        """Add the products of one group of four columns, for each row of x."""
        pair = [(simd.load(values + j * GROUP), selectors >> 2 * j) for j in range(2)]
        for row, own in enumerate(totals):
            inputs = simd.splat_four(x + row * line)
            for j, (weights, choices) in enumerate(pair):
                own[j % len(own)] += weights * simd.select(inputs, choices)

    def sum_streams(call: Call, weight: Pairs, unit: Unit, place: Value) -> None:
        """Multiply one row by the row block at `place` in each stream. The last may be repeated."""
        row_blocks = [
            interleaved_reads.row_block_at(weight, number, place)
            for number in range(interleaved_reads.STREAMS)
        ]
        firsts = [
            least(row_block, weight.row_blocks - 1) * weight.column_blocks
            for row_block in row_blocks
        ]
        totals = [[Variable(simd.zero) for _ in range(GROUP // lanes)] for _ in row_blocks]
        for column_block in span(0, weight.column_blocks):
            for left in range(0, DEPTH, TURN):
                for first, own in zip(firsts, totals, strict=True):
                    take_turn(
                        weight, first + column_block, unit.inputs + column_block * DEPTH, left, own
                    )
        for number, own in enumerate(totals):
            for v, total in enumerate(own):
                simd.store(unit.sums + number * GROUP + v * lanes, total)
        for stream in span(0, interleaved_reads.STREAMS):
            row_block = interleaved_reads.row_block_at(weight, stream, place)
            with when(row_block < weight.row_blocks):
                store_row_block(
                    simd, call, weight, row_block, unit.first_row, unit.sums + stream * GROUP
                )

    def take_turn(
        weight: Pairs, tile: Value, x: Pointer, left: int, totals: list[Variable]
    ) -> None:
        """Add the products of a tile's `TURN` columns from `left` on."""
        words, values = weight.selectors + tile * GROUP, weight.values + tile * TILE
        if left == 0:
            # The values come faster if left to the hardware.
            words.prefetch(interleaved_reads.distance(simd.target))
        selectors = [simd.load_words(words + top) for top in range(0, GROUP, lanes)]
        for column in range(left, left + TURN, 4):
            for v, total in enumerate(totals):
                pair = values + (column * GROUP // 2 + v * lanes)
                add_pair(pair, selectors[v] >> column, x + column, 0, [[total]])

    def sum_row_blocks(call: Call, weight: Pairs, unit: Unit) -> None:
        for row_block in span(unit.first_row_block, unit.end_row_block):
            for rows in cases(unit.rows, most_rows):
                if simd.per_lane > 1:
                    bfloat16_gemv.sum_row_block(simd, weight, unit, row_block, rows)
                    continue
                # One pass keeps memory busy, but needs registers for the whole row block.
                vectors = GROUP // lanes if rows * GROUP // lanes <= ONE_PASS else 1
                for top in span(0, GROUP, vectors * lanes):
                    sum_rows(weight, unit, row_block, top, rows, vectors)
            for row in span(0, unit.rows):
                store_row_block(
                    simd, call, weight, row_block, unit.first_row + row, unit.sums + row * GROUP
                )

    def multiply(_: Simd, call: Call, weight: Pairs, unit: Unit) -> None:
        suits_streams = unit.rows.equals(1) & (weight.row_blocks > FEWEST_STREAMED - 1)
        for is_streamed in each_way(streams_lone_row, suits_streams):
            if is_streamed:
                for place in span(*interleaved_reads.share(weight, unit)):
                    sum_streams(call, weight, unit, place)
            else:
                sum_row_blocks(call, weight, unit)

    return multiply
