"""The backward pass of a product with a packed weight. It is dense.

Autograd must see what it would with a stock layer, so the same tensors are saved: x only for the
weight's gradient, and the weight only for that of x. A write to one of them before the backward
pass is then an error just when it would be for `nn.Linear`.
"""

import math
from typing import Any

import torch
from torch import Tensor

from .options import Use


def save(
    ctx: Any,
    x: Tensor,
    weight: Tensor | None,
    bias: Tensor | None,
    use: Use,
    is_copied: bool = False,
) -> None:
    """Save what `backward` needs, but for the weight's values if the caller has a copy of them."""
    for_x, for_weight = ctx.needs_input_grad[:2]
    values = getattr(weight, "for_backward", weight) if for_x and not is_copied else None
    ctx.save_for_backward(x if for_weight else None, values)
    ctx.weight, ctx.saved_an_alias = weight, values is not weight
    ctx.use, ctx.bias_shape = use, None if bias is None else bias.shape


def backward(
    ctx: Any, grad: Tensor, copied: Tensor | None = None
) -> tuple[Tensor | None, Tensor | None, Tensor | None]:
    """The gradients of x, the weight and the bias. `copied` is that copy, as (out, in)."""
    x, values = ctx.saved_tensors
    for_x, for_weight = ctx.needs_input_grad[:2]
    rows = math.prod(grad.shape[:-1])
    flat = grad.reshape(rows, grad.shape[-1])
    grad_x = grad_weight = grad_bias = None
    if for_x:
        if copied is not None:
            values = ctx.use.orient(copied)
        if for_weight and ctx.saved_an_alias and torch.is_grad_enabled():
            values = _Linked.apply(ctx.weight, values)
        # A view of a packed weight would borrow it, so the other operand is transposed.
        grad_x = values.mm(flat.T).T if ctx.use.transposed else flat.mm(values)
        grad_x = grad_x.reshape(*grad.shape[:-1], grad_x.shape[-1])
    if for_weight:
        inputs = x.reshape(rows, x.shape[-1])
        grad_weight = inputs.T.mm(flat) if ctx.use.transposed else flat.T.mm(inputs)
        if ctx.use.keep_pattern:
            grad_weight = grad_weight.masked_fill(ctx.weight == 0, 0)
    if ctx.bias_shape is not None and ctx.needs_input_grad[2]:
        grad_bias = grad.sum_to_size(ctx.bias_shape)
    return grad_x, grad_weight, grad_bias


class _Linked(torch.autograd.Function):
    """The saved values, with their gradient going to the weight, for a second derivative."""

    generate_vmap_rule = True

    @staticmethod
    def forward(weight: Tensor, values: Tensor) -> Tensor:
        return values.detach()  # which shares their memory and version counter

    @staticmethod
    def setup_context(ctx: Any, inputs: Any, output: Tensor) -> None:
        pass

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:
        return grad, None
