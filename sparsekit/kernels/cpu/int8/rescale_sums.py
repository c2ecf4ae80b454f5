"""Scale a line's integer sums, and add them up in float32."""

from collections.abc import Sequence

from ..frame.epilogue import SumsFromBias
from ..jit.instructions import choose, either
from ..jit.tracer import Pointer, Value, builder
from .quantize_inputs import Lines, header


class Totals(SumsFromBias):
    """A batch's results. Each column block of x has its own scale, which `add` applies."""

    def add(
        self,
        form: Lines,
        lines: Pointer,
        first: Value,
        sums: Sequence[Sequence[Value]],
        column_block: Value,
        top: Value,
        height: int,
    ) -> None:
        """Add the sums of a column block's lines, from number `first`, which lies at `lines`.

        Each line has vectors for the weight rows from `top` on. A row block is `height` rows.
        """
        simd, weight = self.simd, self.weight
        places = range(0, len(sums[0]) * simd.lanes, simd.lanes)
        code_sums = weight.code_sums + column_block * weight.row_blocks * height + top
        factors = [(simd.load(weight.scales + top + i), simd.load(code_sums + i)) for i in places]
        # The lines that start a row's total.
        opening = choose(column_block > 0, 0, self.unit.rows - first)
        bias, start = self.bias + (top - self.left), self.start + (top - self.left)
        for number, vectors in enumerate(sums):
            scale, offset, row = header(simd, lines + number * form.stride)
            total = start + row * self.stride
            before = either(opening > number, bias, total)
            for i, vector, (weight_scale, code_sum) in zip(places, vectors, factors, strict=True):
                whole = Value(builder().sitofp(vector.llvm, simd.vector)) + offset * code_sum
                simd.store(total + i, whole * (weight_scale * scale) + simd.load(before + i))
