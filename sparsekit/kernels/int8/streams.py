"""Read the weights from several places at once, when there is only one row of x.

Such a product waits on memory, and a core fetches four distant runs of addresses faster than one:
on Zen 3, by 15%. So the slabs are cut into equal *streams*, and a unit takes its share of each.
"""

from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from ..frame.operands import Call, Unit
from ..jit.byte_simd import byte_simd
from ..jit.simd import Simd
from ..jit.target import Target
from ..jit.tracer import Value, least, when
from .lines import SPARE
from .totals import Totals

STREAMS = 4
MOST_LINES = 2  # that a step of one row can have


class Stream(NamedTuple):
    """A run of slabs. Those from `end` on do not exist, and their sums must be dropped."""

    first: Value
    end: Value
    totals: Totals


def uses_streams(target: Target) -> bool:
    """Not with VBMI: on Zen 4 and Zen 5, streams gain nothing, and cost up to 15%."""
    return byte_simd(target).window == 16


def by_row_count(target: Target, unit: Unit) -> Iterator[bool]:
    """Emit the body for a lone row that takes streams (True), and for any other unit (False)."""
    if not uses_streams(target):
        yield False
        return
    with when(unit.rows.equals(1)):
        yield True
    with when(unit.rows > 1):
        yield False


def share(weight: Any, unit: Unit) -> tuple[Value, Value]:
    """The first and the end of a unit's places in every stream."""
    length = _length(weight)
    return length * unit.first_slab // weight.slabs, length * unit.end_slab // weight.slabs


def open_streams(
    simd: Simd, call: Call, weight: Any, unit: Unit, place: Value, count: Value, height: int
) -> Sequence[Stream]:
    """`count` slabs of each stream, from `place` on.

    Their totals take `STREAMS * count * height` floats of the unit's sums, and of its spare room.
    """
    streams = []
    for number in range(STREAMS):
        first = least(_length(weight) * number + place, weight.slabs)
        end, offset = least(first + count, weight.slabs), count * (number * height)
        own = unit._replace(sums=unit.sums + offset)
        left, width = least(first * height, weight.n_out), (end - first) * height
        totals = Totals(simd, call, weight, own, left, width, unit.spare + SPARE + offset)
        streams.append(Stream(first, end, totals))
    return streams


def _length(weight: Any) -> Value:
    return (weight.slabs + (STREAMS - 1)) // STREAMS
