"""Scale a line's integer sums, and add them up in float32."""

from collections.abc import Sequence

from ..frame.epilogue import SumsFromBias
from ..jit.tracer import Pointer, Value, builder, choose, either
from .lines import Lines, header


class Totals(SumsFromBias):
    """A batch's results. Each step of x has its own scale, so sums are scaled as they are added."""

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
            before = either(opening > number, bias, total)
            for i, vector, (weight_scale, code_sum) in zip(places, vectors, factors, strict=True):
                whole = Value(builder().sitofp(vector.llvm, simd.vector)) + offset * code_sum
                simd.store(total + i, whole * (weight_scale * scale) + simd.load(before + i))
