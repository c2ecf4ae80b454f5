"""A row-major weight, read where it lies by vectors. It takes any number of rows."""

from collections.abc import Callable, Iterator
from typing import Any

from ....host.machine import Caches
from ..frame import bands
from ..frame.bands import Stretch
from ..frame.blocks import GROUP, ceil_div
from ..frame.epilogue import store_outputs
from ..frame.interleaved_reads import STREAMS, WIDE_ROW, streams_floats
from ..frame.operands import Call, Unit, clear, copy, load_rows, widened
from ..frame.product import Stage, Tiling, product_kernel
from ..jit.control import each_way, repeat, span, when
from ..jit.instructions import choose, either, greatest, least, shuffle
from ..jit.target import Precision, Target
from ..jit.tracer import I64, Pointer, Value, Variable
from ..simd.bfloat16_pairs import fastest_simd
from ..simd.floats import Simd
from . import prefetch
from .layout import RowMajor, row_major_record

STRETCH = 64  # vectors
SHARED_STRETCH = 32  # roughly, where a row block's bands share it
FEWEST_SHARING = 6  # rows: fewer are bound by memory, which is read fastest from end to end
SMALLEST_BATCH, LARGEST_BATCH = 24, 96
FEWEST_WIDENED = 18  # rows
MOST_STREAMED = 6  # rows: more leave time to fetch the next band


def tiling(simd: Simd, caches: Caches, n_in: int) -> Tiling:
    """How to cut a product: in batches of x that fill a third of L2."""
    row_bytes = ceil_div(max(n_in, 1), simd.columns) * simd.target.vector_bytes
    batch = min(max(caches.l2 // 3 // row_bytes, SMALLEST_BATCH), LARGEST_BATCH)
    return Tiling(
        recipe=dense_gemv,
        batch=batch,
        overflow=batch // 4,
        sums=bands.row_block_sums(simd),
        spare=bands.band_height(simd) * simd.columns * (1 + STRETCH if _widens_first(simd) else 1),
    )


def _widens_first(simd: Simd) -> bool:
    """Whether a stretch is widened once for many rows, and not again in each tile.

    With AVX2, a tile has only three rows of x, and bfloat16 takes two instructions to widen.
    """
    return simd.precision.name == "bfloat16" and simd.target.name == "avx2"


def dense_gemv(target: Target, precision: Precision) -> Callable[[Any], None]:
    simd = fastest_simd(target, precision)
    return product_kernel(simd, row_major_record(), 1, load_rows, stage(simd))


def stage(simd: Simd, is_leftover: bool = False) -> Stage:
    """The product of a unit's rows. Those left over from panels take one order, to compile less."""
    target, height, columns = simd.target, bands.band_height(simd), simd.columns
    shares_stretches = target.name == "avx512"

    def stretches(weight: RowMajor, longest: Value | int) -> Iterator[tuple[Value, Value]]:
        """Emit a loop over each stretch's first column and length. A partial vector is the last."""
        whole, left = weight.n_in & -columns, Variable(0)
        for _ in repeat(lambda: left < weight.n_in):
            count = choose(left.equals(whole), columns, least(whole - left, longest))
            yield Value(left.llvm), count
            left.set(left + count)

    def band_at(
        call: Call, weight: RowMajor, unit: Unit, top: Value, gap: Value | int, left: Value
    ) -> list[Pointer]:
        """A stretch of weight rows that lie `gap` apart, from `top` on.

        Rows past the weight's last repeat that one, and their sums are never stored.
        """
        numbers = [least(top + gap * r, weight.n_out - 1) for r in range(height)]
        rows = [call.weight + number * weight.n_in + left for number in numbers]
        # A last, partial vector is copied out, so that nothing is read past a row's end.
        edges = [unit.spare.to(call.weight.element) + r * columns for r in range(height)]
        is_edge = weight.n_in - left < columns
        with when(is_edge):
            clear(simd, edges[0], height * columns)
            for row, edge in zip(rows, edges, strict=True):
                copy(simd, row, edge, weight.n_in - left)
        return [either(is_edge, edge, row) for row, edge in zip(rows, edges, strict=True)]

    def add_stretch(unit: Unit, stretch: Stretch) -> None:
        """Add a stretch that no other band shares."""
        if shares_stretches:  # then only a batch that fits one tile comes here
            batch = bands.Rows(Value(I64(0)), unit.rows, FEWEST_SHARING - 1)
            bands.add_rows(simd, unit, stretch, unit.subnormals, batch)
            return
        if not _widens_first(simd) or stretch.ahead is None:  # streams have too few rows
            bands.add_stretch(simd, unit, stretch, unit.subnormals)
            return
        with when(unit.rows < FEWEST_WIDENED):
            bands.add_stretch(simd, unit, stretch, unit.subnormals)
        with when(unit.rows > FEWEST_WIDENED - 1):
            rows = [
                widened(simd, row, stretch.columns, unit.spare + (height + r * STRETCH) * columns)
                for r, row in enumerate(stretch.weights)
            ]
            bands.add_stretch(simd, unit, stretch._replace(weights=rows), unit.subnormals)

    def sum_by_bands(call: Call, weight: RowMajor, unit: Unit, row_block: Value) -> None:
        """Sum a row block a band at a time."""
        for band in span(0, GROUP // height):
            top = row_block * GROUP + band * height
            ahead = prefetch.next_band(simd, call, weight, unit, top)
            for left, count in stretches(weight, STRETCH * columns):
                rows = band_at(call, weight, unit, top, 1, left)
                add_stretch(unit, Stretch(band, rows, left, count, ahead))
        bands.store_bands(simd, call, weight, unit, row_block)

    def sum_by_stretches(call: Call, weight: RowMajor, unit: Unit, row_block: Value) -> None:
        """Sum a row block a stretch at a time, so that later bands find that part of x in L1."""
        vectors = greatest(weight.n_in // columns, 1)
        parts = greatest((vectors + SHARED_STRETCH // 2) // SHARED_STRETCH, 1)
        for left, count in stretches(weight, (vectors + parts - 1) // parts * columns):
            for band in span(0, GROUP // height):
                place = prefetch.Place(row_block, band, left, count)
                ahead = prefetch.later_weights(simd, call, weight, unit, place)
                rows = band_at(call, weight, unit, row_block * GROUP + band * height, 1, left)
                stretch = Stretch(band, rows, left, count, ahead)
                bands.add_stretch(simd, unit, stretch, unit.subnormals)
        bands.store_bands(simd, call, weight, unit, row_block)

    def sum_streams(call: Call, weight: RowMajor, unit: Unit, row_block: Value) -> None:
        """Sum GROUP weight rows, a run from each stream. A band has one row of each run."""
        run = GROUP // STREAMS
        first, gap = row_block * run, weight.row_blocks * run
        for band in span(0, run):
            for left, count in stretches(weight, STRETCH * columns):
                rows = band_at(call, weight, unit, first + band, gap, left)
                add_stretch(unit, Stretch(band, rows, left, count, None))
        by_stream = [band * STREAMS + stream for stream in range(STREAMS) for band in range(run)]
        for row in span(0, unit.rows):
            sums = bands.added_up(simd, unit, row)
            simd.store(sums, shuffle(simd.load(sums, GROUP), None, by_stream))
            for stream in span(0, STREAMS):
                top, own = first + stream * gap, sums + stream * run
                with when(top < weight.n_out):
                    store_outputs(
                        simd, call, weight, unit.first_row + row, top, top + run, own, run
                    )

    def orders(weight: RowMajor, unit: Unit) -> Iterator[Callable[..., None]]:
        """Emit the body for each order that has been timed on the target, and run the quickest."""
        is_streamed = unit.rows < MOST_STREAMED + 1
        if simd.tuning.streams_wide_rows:
            is_streamed = weight.n_in > WIDE_ROW - 1
        can_stream = streams_floats(target) or simd.tuning.streams_wide_rows
        for is_shared in each_way(shares_stretches, unit.rows > FEWEST_SHARING - 1):
            if is_shared:
                yield sum_by_stretches
                continue
            for takes_streams in each_way(can_stream, is_streamed):
                yield sum_streams if takes_streams else sum_by_bands

    def multiply(simd: Simd, call: Call, weight: RowMajor, unit: Unit) -> None:
        for row_block in span(unit.first_row_block, unit.end_row_block):
            clear(simd, unit.sums, unit.rows * bands.row_block_sums(simd))
            for sum_row_block in [sum_by_stretches] if is_leftover else orders(weight, unit):
                sum_row_block(call, weight, unit, row_block)

    return multiply
