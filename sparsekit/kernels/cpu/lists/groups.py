"""The loop over a tile's groups, which every many-row kernel on the lists layout has."""

from collections.abc import Iterator
from typing import NamedTuple

from ..frame.blocks import GROUP
from ..frame.operands import clear
from ..frame.tile_work import TileWork
from ..jit.control import span, when
from ..jit.tracer import Pointer, Value, Variable
from .layout import Lists


class Group(NamedTuple):
    """GROUP weight rows whose entries are interleaved."""

    rows: Pointer
    counts: Pointer
    slot: Value  # its first

    @property
    def slots(self) -> Value:
        return self.counts[0] * GROUP

    def sums(self, work: TileWork, lane: Value | int) -> Pointer:
        """The line of sums for one of its rows."""
        return work.sums + self.rows[lane] * work.width


def each_group(weight: Lists, work: TileWork) -> Iterator[Group]:
    """Emit the body for each group of a column block's tile.

    Empty groups are not stored, so the first column block zeroes the sums if it lacks any.
    """
    first, end = weight.groups[work.tile], weight.groups[work.tile + 1]
    with when(work.is_first & ((end - first) * GROUP < work.height)):
        clear(work.simd, work.sums, work.height * work.width)
    slot = Variable(weight.starts[work.tile])
    for number in span(first, end):
        place = number * GROUP
        group = Group(weight.rows + place, weight.counts + place, Value(slot.llvm))
        slot += group.slots
        yield group
