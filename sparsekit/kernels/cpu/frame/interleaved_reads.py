"""Read the weights from several places at once, in a product that waits on memory.

A Zen 3 core fetches four distant runs of addresses 15 to 45% faster than one. So the row blocks are
cut into equal *streams*, and a unit takes the same *places* in each. That pays only in a kernel
with time to spare: one that decodes a bitmask or lists is as quick without. On Zen 5, streams pay
for another reason: a wide dense weight need then be fetched only a little way ahead, which spares
L1.
"""

from typing import Any

from ..jit.target import Target
from ..jit.tracer import Value
from .operands import Unit

STREAMS = 4
WIDE_ROW = 1536  # columns: from here, x and two bands of a dense weight overflow Zen 5's L1


def distance(target: Target) -> int:
    """How many bytes to prefetch ahead in a stream of floats. Chosen on Zen 3 and 5."""
    return 2048 if target.name == "avx512" else 384


def streams_floats(target: Target) -> bool:
    """Whether the float kernels use streams for weights of any width."""
    return target.name == "avx2"


def share(weight: Any, unit: Unit) -> tuple[Value, Value]:
    """The first and the end of a unit's places in every stream."""
    length = _length(weight)
    return (
        length * unit.first_row_block // weight.row_blocks,
        length * unit.end_row_block // weight.row_blocks,
    )


def row_block_at(weight: Any, stream: Value | int, place: Value) -> Value:
    """The row block at a place in a stream. In the last streams, it may not exist."""
    return _length(weight) * stream + place


def _length(weight: Any) -> Value:
    return (weight.row_blocks + (STREAMS - 1)) // STREAMS
