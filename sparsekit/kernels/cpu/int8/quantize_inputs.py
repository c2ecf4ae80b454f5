"""Round a batch of x to bytes.

A *line* is one column block of one row of x: a header, and a byte for each column, which stands for
`(byte + offset) * scale`. The bytes span the column block's own range, from its least value to its
greatest. Where a few outliers make that range coarse for the other values, a second, *fine* line
holds what the first left over. Kernels multiply lines and need not know which is which.

A column block's lines lie together, after their count: one for each row, then the fine ones.
"""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

from llvmlite import ir

from ....weights.formats import INT8_LEVELS
from ..frame.operands import Call, Unit, clear, copy
from ..images.geometry import Geometry
from ..images.patches import write_patch
from ..jit.control import span, when
from ..jit.instructions import either, greatest, joined, least
from ..jit.tracer import CACHE_LINE, I8, I32, I64, Pointer, Value, Variable, builder
from ..simd.floats import Simd
from ..simd.half_precision import F32
from ..simd.int8 import QUAD
from .column_blocks import DEEPEST

# A fine line is added when half the range is this many times the mean size. Gaussian numbers give
# about 4. At this limit a language model has about a tenth more lines; a lower one costs more than
# that, and gains little beside the error of the weights.
CREST = 24.0
FINE_LEVELS = 252.0
ROUNDER = 1.5 * 2**23  # a float32 sum with this is a whole number, whose low byte is the code
SHRINK = 0.5 / DEEPEST  # keeps a sum of finite sizes finite
SMALLEST_NORMAL = 2.0**-126

HEADER = CACHE_LINE
SCALE_AT, OFFSET_AT, ROW_AT = 0, 4, 8
PLANE = DEEPEST + CACHE_LINE  # a window may start at a column block's last column
SPARE = QUAD * 16  # floats at the start of `unit.spare`, for the columns after whole vectors


@dataclass(frozen=True)
class Lines:
    """The form in which a kernel takes its lines."""

    are_unsigned: bool
    planes: int = 1  # copies of the bytes, each further from a cache line's start than the last

    @property
    def stride(self) -> int:
        """Bytes from one line to the next. An odd number of cache lines spreads over all sets."""
        return (HEADER + self.planes * PLANE) | CACHE_LINE

    @property
    def plane_stride(self) -> int:
        return PLANE - CACHE_LINE // self.planes

    def scratch_for_a_row(self, column_blocks: int) -> int:
        """In floats."""
        return column_blocks * (HEADER + 2 * self.stride) // 4

    def of_column_block(self, unit: Unit, column_block: Value) -> tuple[Pointer, Pointer]:
        """Where a column block's count of lines is, and its first line."""
        start = unit.inputs.to(I8) + column_block * (unit.rows * (2 * self.stride) + HEADER)
        return start.to(I64), start + HEADER

    def load(self, simd: Simd, call: Call, weight: Any, unit: Unit) -> None:
        """Make the lines of a batch. An image is channels-last, and is unfolded row by row."""
        patch = (unit.spare + SPARE).to(call.x.element)
        for column_block in span(0, weight.column_blocks):
            self.of_column_block(unit, column_block)[0].write(unit.rows)
        for row in span(0, unit.rows):
            position = unit.first_row + row
            with when(call.geometry.exists):
                write_patch(simd, Geometry.at(call.geometry), call.x, position, patch)
            whole = either(call.geometry.exists, patch, call.x + position * weight.n_in)
            for column_block in span(0, weight.column_blocks):
                left = column_block * weight.depth
                count = least(weight.n_in - left, weight.depth)
                columns = _Columns(simd, whole + left, count, unit.spare)
                self._round(simd, columns, row, *self.of_column_block(unit, column_block))

    def _round(
        self, simd: Simd, columns: "_Columns", row: Value, count: Pointer, first: Pointer
    ) -> None:
        low, high, size = columns.survey()
        # `size - size` is NaN if any value is not finite, and so then is all of the row's result.
        scale = high * (1 / INT8_LEVELS) - low * (1 / INT8_LEVELS) + (size - size)
        inverse = simd.filled(1.0) / greatest(scale, simd.filled(SMALLEST_NORMAL))
        middle = (high * 0.5 + low * 0.5) * inverse + ROUNDER - ROUNDER
        shift = 128.0 if self.are_unsigned else 0.0
        rounder = simd.filled(ROUNDER + shift) - middle

        def write(
            index: Value, scale: Value, offset: Value, code: Callable[[Value], Value]
        ) -> None:
            line = first + index * self.stride
            (line + SCALE_AT).write(simd.lane(scale, 0))
            (line + OFFSET_AT).write(simd.lane(offset, 0))
            (line + ROW_AT).write(row)
            for column, vectors in columns:
                codes = _low_bytes([code(vector) for vector in vectors])
                for plane in range(self.planes):
                    (line + column + (HEADER + plane * self.plane_stride)).write(codes)

        def fine_code(vector: Value) -> Value:
            left_over = vector * inverse - (vector * inverse + rounder - rounder)
            return left_over * FINE_LEVELS + (ROUNDER + shift)

        write(row, scale, middle - shift, lambda vector: vector * inverse + rounder)
        mean = size / (_float_of(simd, columns.count) * SHRINK)
        is_coarse = scale * (INT8_LEVELS / 2 / CREST) > mean
        with when(Value(builder().extract_element(is_coarse.llvm, I32(0)))):
            index = count[0]
            count.write(index + 1)
            write(index, scale * (1 / FINE_LEVELS), simd.filled(-shift), fine_code)


class _Columns:
    """One column block of a row of x, in runs of four vectors. The last is padded with zeros."""

    def __init__(self, simd: Simd, x: Pointer, count: Value, spare: Pointer) -> None:
        self.simd, self.x, self.count, self.spare = simd, x, count, spare
        self.whole = count & -(QUAD * simd.lanes)
        with when(self.whole < count):
            clear(simd, spare, QUAD * simd.lanes)
            copy(simd, x + self.whole, spare, count - self.whole)

    def __iter__(self) -> Iterator[tuple[Value, list[Value]]]:
        """Emit a loop over the runs, with the first column of each."""
        for column in span(0, self.whole, QUAD * self.simd.lanes):
            yield column, self._run(self.x + column)
        with when(self.whole < self.count):
            yield self.whole, self._run(self.spare)

    def survey(self) -> tuple[Value, Value, Value]:
        """In every lane: the least and greatest of the values and zero, and their shrunk sizes."""
        simd = self.simd
        low, high = Variable(simd.zero), Variable(simd.zero)
        sizes = [Variable(simd.zero) for _ in range(QUAD)]
        for _, (a, b, c, d) in self:
            low.set(least(least(least(a, b), least(c, d)), low))
            high.set(greatest(greatest(greatest(a, b), greatest(c, d)), high))
            for size, vector in zip(sizes, (a, b, c, d), strict=True):
                size += _absolute(vector) * SHRINK
        total = (sizes[0] + sizes[1]) + (sizes[2] + sizes[3])
        return (
            simd.across(low, least),
            simd.across(high, greatest),
            simd.across(total, Value.__add__),
        )

    def _run(self, start: Pointer) -> list[Value]:
        return [self.simd.load(start + i * self.simd.lanes) for i in range(QUAD)]


def header(simd: Simd, line: Pointer) -> tuple[Value, Value, Value]:
    """A line's scale and offset in every lane, and the row of the batch that it is for."""
    scale, offset = (simd.splat((line + place).to(F32)) for place in (SCALE_AT, OFFSET_AT))
    return scale, offset, (line + ROW_AT).read(I64)


def _float_of(simd: Simd, integer: Value) -> Value:
    single = Value(builder().sitofp(integer.llvm, F32)).view(ir.VectorType(F32, 1))
    return simd.spread(single)


def _absolute(vector: Value) -> Value:
    kind = vector.llvm.type
    return (vector.view(ir.VectorType(I32, kind.count)) & 0x7FFFFFFF).view(kind)


def _low_bytes(vectors: list[Value]) -> Value:
    floats = joined(vectors)
    count = floats.llvm.type.count
    words = floats.view(ir.VectorType(I32, count))
    return Value(builder().trunc(words.llvm, ir.VectorType(I8, count)))
