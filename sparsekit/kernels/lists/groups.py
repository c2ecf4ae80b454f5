"""The loop over a tile's groups, which every many-row kernel on the lists layout has."""

from collections.abc import Iterator
from typing import NamedTuple

from ..frame.operands import clear
from ..frame.panels import Step
from ..frame.slabs import GROUP
from ..jit.tracer import Pointer, Value, Variable, span, when
from .layout import Lists


class Group(NamedTuple):
    """GROUP weight rows whose entries are interleaved."""

    rows: Pointer
    counts: Pointer
    slot: Value  # its first

    @property
    def slots(self) -> Value:
        return self.counts[0] * GROUP

    def sums(self, step: Step, lane: Value | int) -> Pointer:
        """The line of sums for one of its rows."""
        return step.sums + self.rows[lane] * step.width


def each_group(weight: Lists, step: Step) -> Iterator[Group]:
    """Emit the body for each group of a step's tile.

    A tile leaves out empty groups, so a first step that has any starts by zeroing all the sums.
    """
    first, end = weight.groups[step.tile], weight.groups[step.tile + 1]
    with when(step.is_first & ((end - first) * GROUP < step.height)):
        clear(step.simd, step.sums, step.height * step.width)
    slot = Variable(weight.starts[step.tile])
    for number in span(first, end):
        place = number * GROUP
        group = Group(weight.rows + place, weight.counts + place, Value(slot.llvm))
        slot += group.slots
        yield group
