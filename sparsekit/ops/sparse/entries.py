"""A pattern with values, and its products for autograd.

The gradients of `product` and `sampled` are products of the same two kinds, so derivatives of any
order stay at the entries.
"""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from ...host import torch_private
from ...host.modes import is_recorded, needs_torchs_rules
from ...weights.memory import is_plain
from . import compute
from .pattern import Pattern


@dataclass(frozen=True, eq=False)
class Entries:
    """A sparse matrix whose values may require a gradient. There is one for each index."""

    pattern: Pattern
    values: Tensor

    @property
    def shape(self) -> tuple[int, int]:
        return self.pattern.shape

    @property
    def dtype(self) -> torch.dtype:
        return self.values.dtype

    @property
    def device(self) -> torch.device:
        return self.values.device

    def transposed(self) -> "Entries":
        return Entries(self.pattern.T, self.values)

    def to_sparse(self) -> Tensor:
        """A COO tensor, through which the values get their gradient."""
        indices = torch.stack(self.pattern.coordinates())
        values = self.values[: indices.shape[1]]
        return torch.sparse_coo_tensor(
            indices, values, self.shape, device=self.device, check_invariants=False
        )

    def times(self, b: Tensor) -> Tensor:
        """`self @ b`, for a matrix b that has been checked to suit it."""
        return _product(self.pattern, self.values, b)


def _product(pattern: Pattern, values: Tensor, b: Tensor) -> Tensor:
    if _is_for_torch(values, b):
        return compute.portable_product(pattern, values, b)
    if is_recorded(values, b):
        return _Product.apply(pattern, values.clone() if values.is_inference() else values, b)
    return compute.product(pattern, values, b)


def _sampled(pattern: Pattern, left: Tensor, right: Tensor) -> Tensor:
    if _is_for_torch(left, right):
        return compute.portable_sampled(pattern, left, right)
    if is_recorded(left, right):
        return _Sampled.apply(pattern, left, right)
    return compute.sampled(pattern, left, right)


def _is_for_torch(one: Tensor, other: Tensor) -> bool:
    return not (is_plain(one) and is_plain(other)) or needs_torchs_rules(one, other)


def _save(ctx: Any, pattern: Pattern, first: Tensor, second: Tensor) -> None:
    """Each operand is needed only for the other's gradient."""
    _, for_first, for_second = ctx.needs_input_grad
    ctx.pattern = pattern
    ctx.save_for_backward(first if for_second else None, second if for_first else None)


class _Product(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, pattern: Pattern, values: Tensor, b: Tensor) -> Tensor:
        _save(ctx, pattern, values, b)
        y = compute.product(pattern, values, b)
        return y.detach() if torch_private.may_be_view(y) else y  # or it could not be written to

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        values, b = ctx.saved_tensors
        return (
            None,
            None if b is None else _sampled(ctx.pattern, grad, b),
            None if values is None else _product(ctx.pattern.T, values, grad),
        )


class _Sampled(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, pattern: Pattern, left: Tensor, right: Tensor) -> Tensor:
        _save(ctx, pattern, left, right)
        return compute.sampled(pattern, left, right)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        left, right = ctx.saved_tensors
        return (
            None,
            None if right is None else _product(ctx.pattern, grad, right),
            None if left is None else _product(ctx.pattern.T, grad, left),
        )
