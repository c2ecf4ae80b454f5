"""Scale a line's integer sums, and add them up into y."""

from collections.abc import Sequence
from typing import Any

from ..frame.operands import Call, Unit, clear, copy
from ..jit.simd import Simd
from ..jit.tracer import Pointer, Value, builder, choose, least, span, when
from .lines import Lines, header


class Totals:
    """The float32 results of a batch, for `width` outputs from `left` on.

    They are added up in y itself where that is float32 and has all those outputs, and otherwise in
    scratch. `bias` is room for `width` floats.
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
        self.y = call.y + unit.first_row * weight.n_out + left
        self.count = least(weight.n_out - left, width)
        self.start, self.stride, self.is_in_scratch = unit.sums, width, width > 0
        if simd.precision.itemsize == 4:
            self.is_in_scratch = self.count < width
            self.start = _either(self.is_in_scratch, unit.sums, self.y)
            self.stride = choose(self.is_in_scratch, width, weight.n_out)
        clear(simd, bias, width)
        with when(call.bias.exists):
            copy(simd, call.bias + left, bias, self.count)

    def add(
        self,
        form: Lines,
        lines: Pointer,
        first: Value,
        sums: Sequence[Sequence[Value]],
        step: Value,
        top: Value,
        height: int,
    ) -> None:
        """Add the sums of some lines of a step, which start at number `first` and at `lines`.

        Each line has vectors for the weight rows from `top` on. A slab is `height` rows.
        """
        simd, weight = self.simd, self.weight
        places = range(0, len(sums[0]) * simd.lanes, simd.lanes)
        code_sums = weight.code_sums + step * weight.slabs * height + top
        factors = [(simd.load(weight.scales + top + i), simd.load(code_sums + i)) for i in places]
        opening = choose(step > 0, 0, self.unit.rows - first)  # the lines that start a row's total
        bias, start = self.bias + (top - self.left), self.start + (top - self.left)
        for number, vectors in enumerate(sums):
            scale, offset, row = header(simd, lines + number * form.stride)
            total = start + row * self.stride
            before = _either(opening > number, bias, total)
            for i, vector, (weight_scale, code_sum) in zip(places, vectors, factors, strict=True):
                whole = Value(builder().sitofp(vector.llvm, simd.vector)) + offset * code_sum
                simd.store(total + i, whole * (weight_scale * scale) + simd.load(before + i))

    def finish(self) -> None:
        """Copy the totals to y, unless they are there."""
        with when(self.is_in_scratch):
            for row in span(0, self.unit.rows):
                target = self.y + row * self.weight.n_out
                copy(self.simd, self.start + row * self.stride, target, self.count)


def _either(condition: Value, yes: Pointer, no: Pointer) -> Pointer:
    return Pointer(choose(condition, yes, no).llvm, yes.element)
