"""When the bitmask layout is multiplied in register tiles, and how its rows are read for them."""

from ..frame.tile_work import TileWork, Totals
from ..frame.tiles import Row, add_tile, fitting_height
from ..jit.instructions import count_ones
from ..jit.tracer import Pointer, Value, Variable
from ..simd.floats import Simd
from .expand import spread_row

NARROWEST = 4  # vectors: with fewer, the loops of a pattern are too short to pay


def is_tiled(simd: Simd, vectors: int) -> bool:
    """Whether tiles serve a panel of this width. With 16 registers they lose at every width."""
    return simd.target.name == "avx512" and (vectors >= NARROWEST or simd.per_lane > 1)


def tile_height(simd: Simd, vectors: int) -> int:
    """How many weight rows share each load."""
    return fitting_height(simd, vectors) if is_tiled(simd, vectors) else 1


def spreads_weights(work: TileWork) -> bool:
    """Whether a row is expanded first, so that its weights are found without counting bits."""
    simd = work.simd
    return is_tiled(simd, work.vectors) and (
        simd.per_lane > 1 or not simd.tuning.counts_bits_in_tiles
    )


def read_row(
    work: TileWork, mask: Pointer, depth: int, values: Pointer, done: Variable, spare: Pointer
) -> Row:
    """The next row of a tile, whose values start at `done`. It advances `done`."""
    if not spreads_weights(work):
        row = Row(mask.bits(depth), values + done)
        done += count_ones(row.lines)
        return row
    spread_row(work.simd, mask, depth, values, done, spare)
    if work.simd.per_lane == 1:
        return Row(mask.bits(depth), spare, is_spread=True)
    lines = _by_pairs(mask.bits(64))
    if depth > 64:
        lines = lines | _by_pairs((mask + 8).bits(depth - 64)) << 32
    return Row(lines, spare, is_spread=True)


def _by_pairs(bits: Value) -> Value:
    """A bit for each two of 64, which is set if either is."""
    word = bits | bits >> 1
    for run in (1, 2, 4, 8, 16):
        even_runs = sum(1 << bit for bit in range(64) if not bit & run)
        word = word & even_runs
        word = word | word >> run
    return word & 0xFFFFFFFF


def add_rows(work: TileWork, rows: list[Row], sums: Pointer) -> None:
    """Add the products of some consecutive weight rows to their sums."""
    totals = [Totals(work).load(sums + r * work.width) for r in range(len(rows))]
    add_tile(work, rows, totals)
    for r, own in enumerate(totals):
        own.store(sums + r * work.width)
