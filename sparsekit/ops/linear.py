"""`F.linear` with a planned weight."""

import functools
import math
from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from ..backends.contract import Run
from ..backends.registry import DENSE
from ..backends.transposing import row_major
from ..host import modes, torch_private
from ..options import AS_USUAL, Use
from ..weights.memory import is_row_major
from . import dispatch, gradients, sparse_x, transposes
from .dispatch import Op
from .operands import Bias, check, check_bias, check_tensors, check_width
from .planned import PlannedWeight
from .sparse import linear as with_entries


class Linear(Op):
    settings: tuple[int, ...] = ()
    is_cast = False

    def stock(self, x: Tensor, weight: Tensor, bias: Bias, use: Use = AS_USUAL) -> Tensor:
        """torch's own dense product."""
        check_tensors(x, bias)
        return F.linear(x, use.orient(gradients.masked(weight, use)), bias)

    def result(self, x: Tensor, shape: Any, is_channels_last: bool) -> tuple[list[int], bool]:
        """The shape of the product with a weight of (out, in), and whether it is channels-last."""
        return [*x.shape[:-1], shape[0]], False

    def rows(self, x: Tensor, planned: PlannedWeight) -> int:
        return math.prod(x.shape[:-1])

    def bind(self, x: Tensor, planned: PlannedWeight, bias: Bias) -> Run:
        check_width(x, planned)
        check("x", x, planned)
        leading, n_out = x.shape[:-1], planned.shape[0]
        if bias is not None:
            check("the bias", bias, planned)
            check_bias(bias, (*leading, n_out))
        run = self._run_for(leading, planned)
        is_usual = bias is None or (is_row_major(bias) and bias.shape == (n_out,))
        return run if is_usual and is_row_major(x) else functools.partial(_copying, run, n_out)

    def _run_for(self, leading: tuple[int, ...], planned: PlannedWeight) -> Run:
        if 0 in leading or 0 in planned.shape:
            return functools.partial(empty_product, (*leading, planned.shape[0]))
        return planned.run_for(leading)

    def by_torch(
        self, x: Tensor, planned: PlannedWeight, bias: Bias, weight: Any, use: Use
    ) -> Tensor:
        """A sparse matrix stays sparse."""
        if weight is None and planned.arrived_sparse:
            return with_entries.linear(x, planned.entries(), bias)
        if (entries := sparse_x.entries_of(x, planned, bias)) is None:
            return self.stock(x, planned.readable() if weight is None else weight, bias, use)
        return sparse_x.linear(
            entries,
            lambda: gradients.by_columns(planned, weight, use),
            bias,
            lambda dense: dispatch.apply(self, dense, planned, bias, weight, use),
            planned.shape[0],
            modes.is_recorded(weight),
            planned.plan(sparse_x.rounded(x.shape[0])).seconds,
        )

    def record(
        self, x: Tensor, planned: PlannedWeight, bias: Bias, weight: Any, use: Use, run: Run | None
    ) -> Tensor:
        """Save x as `F.linear` does: as a matrix, and as a copy if autocast would have made one."""
        # Without a gradient for the weight, x is not saved at all.
        if (x.ndim == 2 and not self.is_cast) or not modes.is_recorded(weight):
            return dispatch.recorded(x, weight, bias, self, planned, use, run)
        if run is None:
            check("x", x, planned)
        x = x.clone() if self.is_cast else x
        leading, (n_out, n_in) = x.shape[:-1], planned.shape
        if x.ndim == 2 or x.shape[-1:] != (n_in,) or (bias is not None and bias.ndim > 1):
            return dispatch.recorded(x, weight, bias, self, planned, use, run)
        rows, is_direct = math.prod(leading), run and getattr(run, "func", None) is not _copying
        run = self._run_for((rows,), planned) if is_direct else None
        y = dispatch.recorded(x.reshape(rows, n_in), weight, bias, self, planned, use, run)
        return y.view(*leading, n_out)

    def save(self, ctx: Any, x: Tensor, planned: Any, bias: Bias, weight: Any, use: Use) -> None:
        is_copied, ctx.copy = self.is_cast or weight is None, None
        gradients.save(ctx, x, weight, bias, use, is_copied)
        if is_copied and ctx.needs_input_grad[0]:
            # Packed layouts never change. Only a layer's dense one can be lent, and written to.
            can_change = weight is not None and DENSE in planned.selection.backends
            ctx.copy = planned.to_dense() if can_change else planned

    def backward(self, ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        planned = ctx.copy
        if isinstance(planned, PlannedWeight) and planned.arrived_sparse and ctx.weight is None:
            with torch_private.without_autocast():
                grad_x = dispatch.apply(LINEAR, grad, transposes.transposed(planned), None)
            return grad_x, None, gradients.of_bias(ctx, grad)
        return gradients.backward(ctx, grad, planned)

    def for_autocast(
        self, x: Tensor, planned: PlannedWeight, dtype: torch.dtype, is_recorded: bool
    ) -> Op:
        if dtype is planned.dtype:
            return self
        may_round = not (planned.arrived_sparse or torch_private.count_dispatch_modes())
        is_dense = may_round and planned.plan(self.rows(x, planned)).backend == DENSE.name
        return _RoundedFirst(dtype) if is_dense else _ROUNDED_AFTER


class _RoundedAfter(Linear):
    """Under autocast, our kernels round only their result."""

    is_cast = True


@dataclass(frozen=True)
class _RoundedFirst(Linear):
    """A dense weight under autocast, whose rounded operands can go to tensor cores or AMX."""

    dtype: torch.dtype
    is_cast = True

    def _run_for(self, leading: tuple[int, ...], planned: PlannedWeight) -> Run:
        weight, dtype = planned.readable(), self.dtype
        return lambda x, bias: F.linear(
            x.to(dtype), weight.to(dtype), None if bias is None else bias.to(dtype)
        )

    def backward(self, ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        with torch.autocast(grad.device.type, self.dtype, cache_enabled=False):
            return super().backward(ctx, grad)


LINEAR, _ROUNDED_AFTER = Linear(), _RoundedAfter()


def _copying(run: Run, n_out: int, x: Tensor, bias: Bias) -> Tensor:
    """Bring the operands into the form that a backend takes, and run it."""
    if bias is None:
        return run(row_major(x), None)
    if bias.ndim > 1:
        return run(row_major(x), None).add_(bias)
    return run(row_major(x), bias.resolve_neg().expand(n_out).contiguous())


def empty_product(shape: tuple[int, ...], x: Tensor, bias: Bias) -> Tensor:
    """The product where x or the weight has no elements."""
    y = x.new_zeros(shape)
    return y if bias is None else y.add_(bias)
