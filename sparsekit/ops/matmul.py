"""`W @ b` with a planned weight, for a vector or a matrix b of the right height."""

import functools
import math
from typing import Any

from torch import Tensor

from ..backends import matmul
from ..backends.contract import Run
from ..backends.transposing import row_major
from ..host import torch_private
from ..weights.memory import is_row_major
from . import dispatch, operands, transposes
from .dispatch import Op
from .linear import LINEAR, empty_product
from .operands import Bias
from .planned import PlannedWeight
from .sparse import linear as with_entries


class Matmul(Op):
    """Its x is b. It has no bias, and no gradient for the weight."""

    operation = matmul.MATMUL

    def rows(self, x: Tensor, planned: PlannedWeight) -> int:
        return math.prod(x.shape[1:])

    def bind(self, x: Tensor, planned: PlannedWeight, bias: Bias) -> Run:
        operands.check("b", x, planned)
        if 0 in x.shape or 0 in planned.shape:
            return functools.partial(empty_product, (planned.shape[0], *x.shape[1:]))
        run = planned.run_for(x.shape[1:], self.operation)
        return run if is_row_major(x) else lambda b, _: run(row_major(b), None)

    def by_torch(self, x: Tensor, planned: PlannedWeight, *_: Any) -> Tensor:
        return with_entries.matmul_by(lambda rows: dispatch.apply(LINEAR, rows, planned, None), x)

    def record(self, x: Tensor, planned: PlannedWeight, *others: Any) -> Tensor:
        if not planned.arrived_sparse:  # its gradient may be best done dense, as `LINEAR` knows
            return self.by_torch(x, planned)
        return super().record(x, planned, *others)

    def save(self, ctx: Any, x: Tensor, planned: PlannedWeight, *_: Any) -> None:
        ctx.planned = planned

    def backward(self, ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        with torch_private.without_autocast():
            return dispatch.apply(self, grad, transposes.transposed(ctx.planned), None), None, None

    def for_autocast(self, x: Tensor, planned: PlannedWeight, *_: Any) -> None:
        return None


MATMUL = Matmul()
