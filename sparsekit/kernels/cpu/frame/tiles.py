"""Register tiles, in which several weight rows share each load of x.

A *pattern* says which of those rows have a non-zero in a column. The columns are visited pattern
by pattern, each in a loop of its own, so that every sum stays in one register. The idea is that of
Sparse Register Tiling (Wilkinson, Cheshmi and Dehnavi, 2023).
"""

from collections.abc import Iterator, Sequence
from typing import NamedTuple, Protocol

from ..jit.control import repeat, span
from ..jit.instructions import count_ones, lowest_one
from ..jit.tracer import I64, Pointer, Value, Variable
from ..simd.floats import Simd
from .blocks import GROUP
from .tile_work import TileWork, Totals


class AnyRow(Protocol):
    """One weight row's part of a column block."""

    @property
    def lines(self) -> Value:
        """A bit for each line of the panel that it needs."""

    def weight(self, simd: Simd, line: Value) -> Value:
        """Its weight for a line, in every lane."""


class Row(NamedTuple):
    """A row whose weights lie in the order of their lines."""

    lines: Value
    weights: Pointer
    is_spread: bool = False  # its weights lie among their zeros, one for each line
    stride: int = 1  # from one of its weights to the next

    def weight(self, simd: Simd, line: Value) -> Value:
        place = line if self.is_spread else count_ones(self.lines & (Value(I64(1)) << line) - 1)
        return simd.splat_operand(self.weights + place * self.stride)


def fitting_height(simd: Simd, vectors: int) -> int:
    """How many weight rows share each load. Each takes a register per vector, and one more."""
    return min(simd.tuning.tile_height, (simd.target.registers - 1) // (vectors + 1))


def tiles_of_group(height: int) -> Iterator[tuple[Value, int]]:
    """Emit the body for a group's whole tiles, and for any shorter one: its top, and its height."""
    whole = GROUP // height * height
    yield from ((top, height) for top in span(0, whole, height))
    if whole < GROUP:
        yield Value(I64(whole)), GROUP - whole


def add_tile(work: TileWork, rows: Sequence[AnyRow], totals: list[Totals]) -> None:
    """Add the products of some weight rows to their totals."""
    for pattern in range((1 << len(rows)) - 1, 0, -1):
        lines = Value(I64(-1))
        for r, row in enumerate(rows):
            lines = lines & (row.lines if pattern >> r & 1 else row.lines ^ -1)
        members = [(rows[r], totals[r]) for r in range(len(rows)) if pattern >> r & 1]
        _add_pattern(work, lines, members)


def _add_pattern(work: TileWork, lines: Value, members: list[tuple[AnyRow, Totals]]) -> None:
    left = Variable(lines)
    for _ in repeat(lambda: left.equals(0) ^ 1):
        add_next_line(work, left, members)


def add_next_line(work: TileWork, lines: Variable, members: list[tuple[AnyRow, Totals]]) -> None:
    """Multiply by the lowest of `lines`, and take it out of them."""
    simd, line = work.simd, lowest_one(lines)
    weights = [row.weight(simd, line) for row, _totals in members]
    start = simd.for_loads(work.lines.moved(line * work.line_bytes))
    for v in range(work.vectors):
        inputs = simd.load(start + v * simd.lanes)
        if len(members) > 1:  # or LLVM would load it again for each use
            inputs = simd.in_register(inputs)
        for weight, (_row, own) in zip(weights, members, strict=True):
            own.vectors[v].set(simd.add_products(own.vectors[v], weight, inputs))
    lines.set(lines & lines - 1)
