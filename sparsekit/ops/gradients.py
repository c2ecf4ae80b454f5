"""The backward pass of a product with a packed weight.

It is sparse where `transposes.py` finds that this pays, and dense otherwise, or wherever
torch must see it: for a second derivative, under a mode or transform, and in a compiled graph.

Autograd must see what it would with a stock layer, so the same tensors are saved: x only for the
weight's gradient, and the weight only for that of x. A write to one of them before the backward
pass is then an error just when it would be for `nn.Linear`.
"""

import contextlib
import functools
import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from ..backends.source import runtime
from ..backends.transposing import row_major
from ..errors import KernelError
from ..host import torch_private
from ..host.modes import is_recorded, needs_torchs_rules
from ..kernels.cpu.dense import zeros
from ..options import Use
from ..weights.matrix import raw_bits
from ..weights.memory import check_memory, is_row_major
from . import transposes
from .planned import PlannedWeight
from .sparse import compute, weight_gradient

_Unpack = Callable[[PlannedWeight], Tensor]


def masked(weight: Tensor, use: Use) -> Tensor:
    """The weight for one of torch's own products, with no gradient at any zeros that are kept."""
    is_kept = use.keep_pattern and torch.is_grad_enabled()
    return torch.where(weight != 0, weight, 0) if is_kept else weight


def by_columns(planned: PlannedWeight, weight: Any, use: Use) -> Tensor:
    """The weight as a dense (in, out), whose gradient goes to `weight` if that is given."""
    values = planned.by_columns()
    if not is_recorded(weight):
        return values
    linked = masked(_Linked.apply(weight, use.orient(values.T)), use)
    return use.orient(linked).T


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
    ctx: Any, grad: Tensor, copied: Tensor | PlannedWeight | None = None
) -> tuple[Tensor | None, Tensor | None, Tensor | None]:
    """The gradients of x, the weight and the bias. `copied` is that copy, as (out, in)."""
    x, saved = ctx.saved_tensors
    for_x, for_weight = ctx.needs_input_grad[:2]
    rows = math.prod(grad.shape[:-1])
    flat = grad.reshape(rows, grad.shape[-1])
    unpacked = functools.cache(PlannedWeight.readable)  # both gradients may need it
    grad_x = grad_weight = None
    if for_x:
        grad_x = _of_x(ctx, flat, saved if copied is None else copied, saved is None, unpacked)
        grad_x = grad_x.reshape(*grad.shape[:-1], grad_x.shape[-1])
    if for_weight:
        grad_weight = _of_weight(ctx, flat, x.reshape(rows, x.shape[-1]), unpacked)
    return grad_x, grad_weight, of_bias(ctx, grad)


def of_bias(ctx: Any, grad: Tensor) -> Tensor | None:
    is_wanted = ctx.bias_shape is not None and ctx.needs_input_grad[2]
    return grad.sum_to_size(ctx.bias_shape) if is_wanted else None


def _of_x(ctx: Any, grad: Tensor, values: Any, is_copy: bool, unpacked: _Unpack) -> Tensor:
    if planned := _packed_for_kernels(values, grad):
        trains = ctx.needs_input_grad[1]
        if transposed := transposes.transposed_if_it_pays(planned, len(grad), trains):
            return transposed.run_for((len(grad),))(row_major(grad), None)
        return grad.mm(unpacked(planned))
    if is_copy:
        values = ctx.use.orient(unpacked(values) if isinstance(values, PlannedWeight) else values)
    if ctx.needs_input_grad[1] and ctx.saved_an_alias and torch.is_grad_enabled():
        values = _Linked.apply(ctx.weight, values)
    # A view of a packed weight would borrow it, so the other operand is transposed.
    return values.mm(grad.T).T if ctx.use.transposed else grad.mm(values)


def _of_weight(ctx: Any, grad: Tensor, x: Tensor, unpacked: _Unpack) -> Tensor:
    use = ctx.use
    if use.keep_pattern and (planned := _packed_for_kernels(ctx.weight, grad, x)):
        with contextlib.suppress(KernelError):
            return row_major(use.orient(_at_nonzeros(ctx, planned, grad, x, unpacked)))
    whole = x.T.mm(grad) if use.transposed else grad.T.mm(x)
    return _without_zeros(whole, ctx.weight) if use.keep_pattern else whole


def _without_zeros(whole: Tensor, weight: Any) -> Tensor:
    """A new gradient, cleared where the weight is zero. torch is several times slower at that."""
    values: Any = getattr(weight, "lent_values", None) if _are_for_kernels(whole) else None
    is_like = isinstance(values, Tensor) and values.is_cpu and values.shape == whole.shape
    if is_like and is_row_major(values) and is_row_major(whole):
        with contextlib.suppress(KernelError):
            zeros.keep_where(raw_bits(whole), raw_bits(values), runtime())
            return whole
    return whole.masked_fill(weight == 0, 0)


def _are_for_kernels(*tensors: Tensor) -> bool:
    if torch.is_grad_enabled() or needs_torchs_rules(*tensors) or torch.compiler.is_compiling():
        return False
    return not torch_private.is_any_autocast_enabled() and compute.is_for_kernels(*tensors)


def _at_nonzeros(
    ctx: Any, planned: PlannedWeight, grad: Tensor, x: Tensor, unpacked: _Unpack
) -> Tensor:
    """The weight's gradient as (out, in), with zeros where the weight has them."""
    if pattern := transposes.pattern_if_it_pays(planned, len(x)):
        return weight_gradient.at_entries(pattern, x, grad, planned.estimator.problem)
    whole, shelved = grad.T.mm(x), ctx.weight.shelved(planned)
    values = unpacked(planned) if shelved is None else ctx.use.orient(shelved)
    zeros.keep_where(raw_bits(whole), raw_bits(row_major(values)), runtime())
    return whole


def _packed_for_kernels(weight: Any, grad: Tensor, x: Tensor | None = None) -> PlannedWeight | None:
    """The weight's packed form, if it has one now, and if kernels may take the other operands."""
    tensors = [grad] if x is None else [grad, x]
    if not _are_for_kernels(*tensors):
        return None
    planned = weight if isinstance(weight, PlannedWeight) else getattr(weight, "planned_now", None)
    if planned is None or planned.device.type != "cpu" or not grad.numel():
        return None
    sizes = zip(tensors, planned.shape, strict=False)  # `.data` may have been assigned since
    if any(each.dtype is not planned.dtype or each.shape[1] != size for each, size in sizes):
        return None
    for each in tensors:
        check_memory("a tensor of the backward pass", each)
    return planned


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
