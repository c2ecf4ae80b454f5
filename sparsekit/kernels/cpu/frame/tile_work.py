"""What a kernel for many rows is given for one tile, and the sums that it adds to."""

from collections.abc import Sequence
from typing import NamedTuple

from ..jit.control import when
from ..jit.tracer import Pointer, Value, Variable
from ..simd.floats import Simd


class TileWork(NamedTuple):
    """What a kernel needs to multiply one tile by a panel."""

    simd: Simd
    tile: Value
    is_first: Value  # whether it is its row block's first tile
    height: Value  # of the row block
    columns: Value  # fewer than the layout's depth at the right edge
    vectors: int  # in a line
    lines: Pointer  # this column block's part of the panel
    sums: Pointer  # one line for each row of the row block
    spare: Pointer
    subnormals: Value  # as in a `Unit`
    in_place: Pointer  # the weight, if it is read where it lies

    @property
    def width(self) -> int:
        return self.vectors * self.simd.lanes

    @property
    def line_bytes(self) -> int:
        return self.vectors * self.simd.target.vector_bytes

    def line(self, offset: Value) -> list[Value]:
        """Load the line at byte `offset` of this column block: its column times `line_bytes`."""
        start = self.lines.moved(offset)
        start = self.simd.for_loads(start) if self.vectors > 1 else start
        return [self.simd.load(start + v * self.simd.lanes) for v in range(self.vectors)]


class Totals:
    """One weight row's sums over a panel, in registers."""

    def __init__(self, work: TileWork) -> None:
        self._simd, self._has_sums = work.simd, work.is_first ^ 1
        self.vectors = [Variable(work.simd.zero) for _ in range(work.vectors)]

    def add(self, weight: Value, line: Sequence[Value]) -> None:
        for total, inputs in zip(self.vectors, line, strict=True):
            total.set(self._simd.add_products(total, weight, inputs))

    def load(self, sums: Pointer) -> "Totals":
        for v, total in enumerate(self.vectors):
            total.set(self._simd.load(sums + v * self._simd.lanes))
        return self

    def store(self, sums: Pointer) -> None:
        for v, total in enumerate(self.vectors):
            self._simd.store(sums + v * self._simd.lanes, total)

    def add_to(self, sums: Pointer) -> None:
        """Add to sums, or in a first column block, store them."""
        with when(self._has_sums):
            for v, total in enumerate(self.vectors):
                total += self._simd.load(sums + v * self._simd.lanes)
        self.store(sums)


def rows_together(work: TileWork) -> int:
    """How many weight rows to sum at once: a power of two that leaves registers for operands."""
    most = min(16, work.simd.target.registers * 3 // 4 // work.vectors)
    return 1 << max(most, 1).bit_length() - 1
