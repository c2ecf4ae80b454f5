"""Turn finished sums into outputs. int8 scales its sums first, in `int8/rescale_sums.py`."""

from collections.abc import Iterator
from typing import Any

from ..jit.control import span, when
from ..jit.instructions import choose, either, least, shuffle
from ..jit.tracer import Pointer, Value, Variable
from ..simd.floats import Simd
from .operands import Call, Unit, clear, copy, pieces


class Epilogue:
    """Finishes `lanes` outputs from `output` on. Make it outside a loop over rows: it loads."""

    def __init__(self, simd: Simd, call: Call, output: Value, lanes: int) -> None:
        self._simd, self._call = simd, call
        self._bias, self._scale = (Variable(simd.lane(simd.zero, 0, lanes)) for _ in range(2))
        for vector, source in [(self._bias, call.bias), (self._scale, call.scale)]:
            with when(source.exists):
                vector.set(simd.load(source + output, lanes))

    def store(self, sums: Value, y: Pointer) -> None:
        """Finish the sums as `Call` says, and store them at `y`, which points into `call.y`.

        The sums are for these outputs in one row, or for a single output in consecutive pixels.
        A place may be stored twice, so the result must not depend on what y holds.
        """
        simd, call, lanes = self._simd, self._call, sums.llvm.type.count
        order = [i % self._bias.llvm.type.count for i in range(lanes)]
        bias = shuffle(self._bias, None, order)
        result = Variable(sums + bias)
        with when(call.scale.exists):
            result.set(sums * shuffle(self._scale, None, order) + bias)
            with when(call.residual.equals(0) ^ 1):
                result += simd.load(y.moved(call.residual), lanes)
            with when(call.rectifies > 0):
                result.set(choose(result < 0, 0, result))
        simd.store(y, result)


def store_row_block(
    simd: Simd, call: Call, weight: Any, row_block: Value, row: Value, sums: Pointer
) -> None:
    """Finish one row block's sums for one row of x."""
    top = weight.first_rows[row_block]
    store_outputs(simd, call, weight, row, top, weight.first_rows[row_block + 1], sums, simd.lanes)


def store_outputs(
    simd: Simd, call: Call, weight: Any, row: Value, top: Value, end: Value, sums: Pointer, run: int
) -> None:
    """Finish one row's outputs from `top` to `end`, or to the last one, `run` at a time."""
    count, y = least(end, weight.n_out) - top, call.y + row * weight.n_out + top
    for i, lanes in pieces(count, run):
        place, totals = y + i, simd.load(sums + i, lanes)
        Epilogue(simd, call, top + i, lanes).store(totals, place)


class SumsFromBias:
    """Float32 sums that start from the bias, for a batch's `width` outputs from `left` on.

    The int8 kernels add to them. To save a pass, they are kept in y itself if that is float32 and
    has all those outputs, and otherwise in `unit.sums`. `bias` is room for `width` floats.
    Sums that are to be scaled start from zero, and are never kept in y.
    """

    def __init__(
        self,
        simd: Simd,
        call: Call,
        weight: Any,
        unit: Unit,
        left: Value,
        width: Value,
        bias: Pointer,
    ) -> None:
        self.simd, self.weight, self.unit, self.left, self.bias = simd, weight, unit, left, bias
        self.call, self.y = call, call.y + unit.first_row * weight.n_out + left
        self.count = least(weight.n_out - left, width)
        self.start, self.stride, self.is_in_scratch = unit.sums, width, width > 0
        if simd.precision.itemsize == 4:
            self.is_in_scratch = (self.count < width) | call.scale.exists
            self.start = either(self.is_in_scratch, unit.sums, self.y)
            self.stride = choose(self.is_in_scratch, width, weight.n_out)
        clear(simd, bias, width)
        with when(call.bias.exists & (call.scale.exists ^ 1)):
            copy(simd, call.bias + left, bias, self.count)

    def prefetch(self, first: Value, rows: int, size: int) -> None:
        """For scaled sums, ask early for `size` outputs in some rows of y and the residual."""
        with when(self.call.scale.exists):
            for row in span(first, least(first + rows, self.unit.rows)):
                y = self.y + row * self.weight.n_out
                for start in (y, y.moved(self.call.residual)):
                    start.prefetch(0, size * self.simd.precision.itemsize, level=2)

    def finish(self) -> None:
        """Store the sums, unless they are in y and need nothing more."""
        simd, is_scaled = self.simd, self.call.scale.exists
        with when(is_scaled):
            for y, sums in self._rows():
                for i, lanes in pieces(self.count, simd.lanes):
                    epilogue = Epilogue(simd, self.call, self.left + i, lanes)
                    epilogue.store(simd.load(sums + i, lanes), y + i)
        with when(self.is_in_scratch & (is_scaled ^ 1)):
            for y, sums in self._rows():
                for i, lanes in pieces(self.count, simd.lanes):
                    simd.store(y + i, simd.load(sums + i, lanes))

    def _rows(self) -> Iterator[tuple[Pointer, Pointer]]:
        for row in span(0, self.unit.rows):
            yield self.y + row * self.weight.n_out, self.start + row * self.stride
