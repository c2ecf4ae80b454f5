"""Register tiles on the bitmask layout, in which several weight rows share each load of x.

A *pattern* says which of those rows have a non-zero in a column. The columns are visited pattern
by pattern, each in a loop of its own, so that every sum stays in one register. The idea is that of
Sparse Register Tiling (Wilkinson, Cheshmi and Dehnavi, 2023).
"""

from typing import NamedTuple

from ..frame.panels import Step, Totals
from ..jit.simd import Simd
from ..jit.tracer import (
    I64,
    Pointer,
    Value,
    Variable,
    count_ones,
    lowest_one,
    repeat,
)
from .spreading import spread_row

NARROWEST = 4  # vectors: with fewer, the loops of a pattern are too short to pay


class Row(NamedTuple):
    """One weight row's part of a step."""

    lines: Value  # a bit for each line of the panel that it needs
    weights: Pointer
    is_spread: bool  # its weights lie among their zeros, one for each line

    def weight(self, simd: Simd, line: Value) -> Value:
        """Its weight for a line, in every lane."""
        place = line if self.is_spread else count_ones(self.lines & (Value(I64(1)) << line) - 1)
        return simd.splat_operand(self.weights + place)


def is_tiled(simd: Simd, vectors: int) -> bool:
    """Whether tiles serve a panel of this width. With 16 registers they lose at every width."""
    return simd.target.name == "avx512" and (vectors >= NARROWEST or simd.per_lane > 1)


def tile_height(simd: Simd, vectors: int) -> int:
    """How many weight rows share each load.

    AMD's cores can load as fast as they multiply, and two rows are best on Zen 4. Intel's cannot,
    and three were best on Ice Lake. Each row takes a register for each vector, and one more.
    """
    if not is_tiled(simd, vectors):
        return 1
    return min(2 if simd.target.is_zen else 3, (simd.target.registers - 1) // (vectors + 1))


def spreads_weights(step: Step) -> bool:
    """Whether a row is spread out first. Counting bits to find each weight is faster on Zen 4."""
    simd = step.simd
    return is_tiled(simd, step.vectors) and (simd.per_lane > 1 or not simd.target.is_zen)


def read_row(
    step: Step, mask: Pointer, depth: int, values: Pointer, done: Variable, spare: Pointer
) -> Row:
    """The next row of a tile, whose values start at `done`. It advances `done`."""
    if not spreads_weights(step):
        row = Row(mask.bits(depth), values + done, is_spread=False)
        done += count_ones(row.lines)
        return row
    spread_row(step.simd, mask, depth, values, done, spare)
    if step.simd.per_lane == 1:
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


def add_tile(step: Step, rows: list[Row], sums: Pointer) -> None:
    """Add the products of some consecutive weight rows to their sums."""
    totals = [Totals(step).load(sums + r * step.width) for r in range(len(rows))]
    for pattern in range((1 << len(rows)) - 1, 0, -1):
        lines = Value(I64(-1))
        for r, row in enumerate(rows):
            lines = lines & (row.lines if pattern >> r & 1 else row.lines ^ -1)
        members = [(rows[r], totals[r]) for r in range(len(rows)) if pattern >> r & 1]
        _add_pattern(step, lines, members)
    for r, own in enumerate(totals):
        own.store(sums + r * step.width)


def _add_pattern(step: Step, lines: Value, members: list[tuple[Row, Totals]]) -> None:
    simd, left = step.simd, Variable(lines)
    for _ in repeat(lambda: left.equals(0) ^ 1):
        line = lowest_one(left)
        weights = [row.weight(simd, line) for row, _totals in members]
        start = simd.for_loads(step.lines.moved(line * step.line_bytes))
        for v in range(step.vectors):
            inputs = simd.load(start + v * simd.lanes)
            if len(members) > 1:  # or LLVM would load it again for each use
                inputs = simd.in_register(inputs)
            for weight, (_row, own) in zip(weights, members, strict=True):
                own.vectors[v].set(simd.add_products(own.vectors[v], weight, inputs))
        left.set(left & left - 1)
