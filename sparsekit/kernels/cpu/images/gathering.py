"""Fill one column block of a panel from a channels-first image.

A line is one channel as one tap sees it, which is a stretch of the image as it stands. So nothing
is transposed, and no more of the unfolded image ever exists than the column block that is in L1.

A *piece* is those lanes of one vector whose pixels are evenly spaced in memory, so that one masked
load fetches them. With a stride of 1 and padding that keeps the size, a piece is a whole vector.
"""

from collections.abc import Callable, Iterator
from typing import NamedTuple

from llvmlite import ir

from ..frame.operands import Call, Unit, clear
from ..jit.control import repeat, span, when
from ..jit.instructions import choose, least, shuffle
from ..jit.tracer import I32, I64, Pointer, Value, Variable, builder, constant
from ..simd.floats import Simd
from ..simd.masked_loads import masked_read
from .geometry import LONGEST_SIDE, Geometry

OUTSIDE = -2 * LONGEST_SIDE  # a coordinate that no tap can bring into the image
PIECE_HEADER = 4  # in words of 32 bits


class _Piece(NamedTuple):
    """Where a piece's facts are, in scratch."""

    start: Pointer  # the element of x that lane 0 would take from the first tap and channel
    lane: Pointer  # its first lane, counted through the panel
    rows: Pointer  # for each lane: the first tap's row in the image, or OUTSIDE
    columns: Pointer

    @classmethod
    def number(cls, simd: Simd, unit: Unit, index: Value) -> "_Piece":
        words = unit.inputs.to(I32) + (index + 1) * _piece_words(simd)
        rows = words + PIECE_HEADER
        return cls(words.to(I64), words.to(I64) + 1, rows, rows + simd.lanes)


def _piece_words(simd: Simd) -> int:
    return PIECE_HEADER + 2 * simd.lanes


def scratch_for_a_row(simd: Simd, depth: int) -> int:
    """Room for a piece for each lane, and for one column block's lines."""
    return _table_size(simd) + depth // simd.per_lane


def _table_size(simd: Simd) -> int:
    return _piece_words(simd) + 1  # and, from the lanes together, room for the count of pieces


def lines_of(simd: Simd, unit: Unit, width: Value) -> Pointer:
    return unit.inputs + width * _table_size(simd) + simd.lanes * 4


def find_pieces(simd: Simd, image: Geometry, unit: Unit) -> None:
    """Cut a batch of positions into pieces. It goes by runs within one vector and output row."""
    lane, count = Variable(0), Variable(0)
    numbers = Value(ir.Constant(ir.VectorType(I32, simd.lanes), list(range(simd.lanes))))
    for _ in repeat(lambda: lane < unit.rows):
        position, within = unit.first_row + lane, lane & simd.lanes - 1
        rows_before = position // image.out_width
        number, across = rows_before // image.out_height, position - rows_before * image.out_width
        top = (rows_before - number * image.out_height) * image.stride_down - image.padding_top
        left = (across - within) * image.stride_across - image.padding_left
        start = number * image.channels * image.plane + top * image.width + left
        run = least(least(image.out_width - across, unit.rows - lane), -1 * within + simd.lanes)

        last = _Piece.number(simd, unit, count - 1)
        with when(within.equals(0) | (last.start[0].equals(start) ^ 1)):
            fresh = _Piece.number(simd, unit, count)
            fresh.start.write(start)
            fresh.lane.write(lane)
            fresh.rows.write(Value(constant(numbers.llvm.type, OUTSIDE)))
            count += 1
        piece = _Piece.number(simd, unit, count - 1)
        is_own = (numbers > _words(simd, within - 1)) & (numbers < _words(simd, within + run))
        columns = numbers * _words(simd, image.stride_across) + _words(simd, left)
        piece.rows.write(choose(is_own, _words(simd, top), simd.load_words(piece.rows)))
        piece.columns.write(choose(is_own, columns, simd.load_words(piece.columns)))
        lane.set(lane + run)
    unit.inputs.to(I64).write(count)


def gather(
    simd: Simd, call: Call, image: Geometry, unit: Unit, width: Value, left: Value, columns: Value
) -> None:
    """Write the lines of `columns` of the weight's columns, from `left` on."""
    lines, done = lines_of(simd, unit, width), Variable(0)
    if simd.per_lane > 1:  # two columns are merged into each line
        clear(simd, lines, (columns + 1) // 2 * width)
    for _ in repeat(lambda: done < columns):
        tap = (left + done) // image.channels
        channel, down = left + done - tap * image.channels, tap // image.taps_across
        count = least(image.channels - channel, columns - done)
        below = down * image.dilation_down
        beside = (tap - down * image.taps_across) * image.dilation_across
        x = call.x + channel * image.plane + below * image.width + beside
        for index in span(0, unit.inputs.to(I64)[0]):
            piece = _Piece.number(simd, unit, index)
            mask = _is_within(simd, piece.rows, below, image.height)
            mask = mask & _is_within(simd, piece.columns, beside, image.width)
            lane, source = piece.lane[0], x + piece.start[0]
            target = lines + (lane & -simd.lanes)
            for fetch in _fetchers(simd, call, image, mask):
                for is_merged in _mergings(simd, lane):
                    for i in span(0, count):
                        at = source + i * image.plane
                        (at + width * image.stride_across).prefetch(level=2)  # for the next panel
                        _put(simd, fetch(at), target, done + i, width, is_merged)
        done.set(done + count)


def _is_within(simd: Simd, coordinates: Pointer, shift: Value, size: Value) -> Value:
    moved = simd.load_words(coordinates) + _words(simd, shift)
    return Value(builder().icmp_unsigned("<", moved.llvm, _words(simd, size).llvm))


def _fetchers(
    simd: Simd, call: Call, image: Geometry, mask: Value
) -> Iterator[Callable[[Pointer], Value]]:
    """Emit the body for each kind of stride. A fetcher gives zeros in the lanes that are masked."""
    lanes, stride = simd.lanes, image.stride_across
    extent = call.x, call.x + image.images * image.channels * image.plane
    with when(stride.equals(1)):
        yield lambda at: masked_read(simd.target, at, mask, extent)
    with when(stride.equals(2)):
        order = [lanes if i & 1 else i // 2 for i in range(2 * lanes)]
        spaced, evens = shuffle(mask, mask & 0, order), range(0, 2 * lanes, 2)
        yield lambda at: shuffle(masked_read(simd.target, at, spaced, extent), None, evens)
    with when(stride > 2):
        yield lambda at: _one_by_one(at, stride, mask, call.x)


def _one_by_one(start: Pointer, stride: Value, mask: Value, safe: Pointer) -> Value:
    emit, lanes = builder(), mask.llvm.type.count
    vector = constant(ir.VectorType(start.element, lanes), 0)
    for lane in range(lanes):
        is_wanted = Value(emit.extract_element(mask.llvm, I32(lane)))
        place = Pointer(choose(is_wanted, start + stride * lane, safe).llvm, start.element)
        vector = emit.insert_element(vector, place.read(start.element).llvm, I32(lane))
    return choose(mask, Value(vector), 0)


def _mergings(simd: Simd, lane: Value) -> Iterator[bool]:
    """Emit the body for a piece that starts its vector, and for one that is merged into it."""
    if simd.per_lane > 1:
        yield True
        return
    within = lane & simd.lanes - 1
    with when(within.equals(0)):
        yield False
    with when(within > 0):
        yield True


def _put(
    simd: Simd, stored: Value, lines: Pointer, column: Value, width: Value, is_merged: bool
) -> None:
    words = ir.VectorType(I64 if simd.precision.itemsize == 8 else I32, simd.lanes)
    if simd.per_lane > 1:
        line = lines + (column >> 1) * width
        bits = Value(builder().zext(stored.llvm, words)) << _words(simd, (column & 1) * 16)
    else:
        line, bits = lines + column * width, simd.widen(stored).view(words)
    line.write(bits | line.read(words) if is_merged else bits)


def _words(simd: Simd, number: Value) -> Value:
    """An integer in every lane, in 32 bits."""
    one = Value(builder().trunc(number.llvm, I32)).view(ir.VectorType(I32, 1))
    return shuffle(one, None, [0] * simd.lanes)
