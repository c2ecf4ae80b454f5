"""One row of x in int8, by the streams of `frame/interleaved_reads.py`."""

from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from ..frame.interleaved_reads import STREAMS, row_block_at
from ..frame.operands import Call, Unit
from ..jit.control import each_way
from ..jit.instructions import least
from ..jit.target import Target
from ..jit.tracer import Value
from ..simd.floats import Simd
from ..simd.int8 import byte_simd
from .quantize_inputs import SPARE
from .rescale_sums import Totals

MOST_LINES = 2  # that a column block of one row can have


class Stream(NamedTuple):
    """A run of row blocks. Those from `end` on do not exist, and their sums must be dropped."""

    first: Value
    end: Value
    totals: Totals


def uses_streams(target: Target) -> bool:
    """Whether one row uses streams. With VBMI it does not: they cost up to 15% on Zen 4 and 5."""
    return byte_simd(target).window == 16


def by_row_count(target: Target, unit: Unit) -> Iterator[bool]:
    """Emit the body for a lone row that takes streams (True), and for any other unit (False)."""
    return each_way(uses_streams(target), unit.rows.equals(1))


def open_streams(
    simd: Simd, call: Call, weight: Any, unit: Unit, place: Value, count: Value, height: int
) -> Sequence[Stream]:
    """`count` row blocks of each stream, from `place` on.

    Their totals take `STREAMS * count * height` floats of the unit's sums, and of its spare room.
    """
    streams = []
    for number in range(STREAMS):
        first = least(row_block_at(weight, number, place), weight.row_blocks)
        end, offset = least(first + count, weight.row_blocks), count * (number * height)
        own = unit._replace(sums=unit.sums + offset)
        left, width = least(first * height, weight.n_out), (end - first) * height
        totals = Totals(simd, call, weight, own, left, width, unit.spare + SPARE + offset)
        streams.append(Stream(first, end, totals))
    return streams
