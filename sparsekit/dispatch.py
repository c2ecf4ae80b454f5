"""Call a planned weight from torch: check the operands, and choose the route to the product.

There are three routes. Operands like earlier ones go straight to their backend. Others are checked
first. Both are recorded for autograd if need be. What no kernel can take goes to `F.linear`.
"""

import math
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, get_num_threads, is_grad_enabled, strided
from torch.autograd import forward_ad

from . import gradients
from .backends.contract import Run
from .backends.registry import DENSE
from .errors import InvalidTypeError, OperandError
from .host import torch_private
from .host.modes import unwatched
from .host.torch_private import Check, is_instrumented
from .options import AS_USUAL, Use
from .planned import PlannedWeight, Route, remember
from .weights.matrix import dtype_name
from .weights.memory import check_memory, is_plain, is_row_major


def apply(
    x: Tensor,
    packed: PlannedWeight,
    bias: Tensor | None,
    weight: Tensor | None = None,
    use: Use = AS_USUAL,
) -> Tensor:
    """`F.linear` with a packed weight. `weight` is the tensor that gets its gradient, if any."""
    recording = is_grad_enabled() and _any_requires_grad(x, bias, weight)
    if not is_instrumented():
        route = packed.last_route  # which is most often the one, and is quicker to try than to find
        if route is None or not route.accepts(x, bias):
            route = _known_route(x, packed, bias)
        if route is not None:
            if recording:
                return _record_on_route(x, packed, bias, weight, use, route)
            return route.run(x, bias)
    if not takes(x, weight, bias):
        if weight is not None and torch_private.is_jit_tracing():
            raise OperandError(
                "torch.jit.trace would keep a packed weight, which it cannot save; trace the "
                "layer's to_linear() instead"
            )
        return stock(x, _dense(packed) if weight is None else weight, bias, use)
    if torch_private.is_any_autocast_enabled() and (dtype := autocast_dtype(packed)):
        with torch.autocast(packed.device.type, enabled=False):
            x, bias = autocast_operands(x, bias, packed)
            if not recording:
                return apply(x, packed, bias, weight, use).to(dtype)
            y = _record(x, packed, bias, weight, use, is_cast=dtype != packed.dtype)
            return y.to(dtype)
    if recording:
        y = _record(x, packed, bias, weight, use, is_cast=False)
    else:
        y = multiply(x, packed, bias)
    if not torch_private.count_dispatch_modes():
        _remember_route(x, packed, bias)
    return y


def takes(x: Any, weight: Any, bias: Any) -> bool:
    """Whether `apply` does this product itself, and does not hand it to `F.linear`.

    While autograd records, the answer must not depend on a dispatch mode or a forward-AD level.
    Checkpointing runs the forward pass again, perhaps outside them, and needs the same tensors
    to be saved both times.
    """
    if not (is_plain(x) and (bias is None or is_plain(bias))):
        return False
    if torch_private.are_transforms_active() or torch_private.is_jit_tracing():
        return False
    if torch_private.is_forward_ad_active() and any(map(_has_tangent, (x, weight, bias))):
        return False
    if torch_private.count_dispatch_modes() == 0:
        return True
    return torch.is_grad_enabled() and _any_requires_grad(x, bias, weight)


def multiply(x: Tensor, packed: PlannedWeight, bias: Tensor | None) -> Tensor:
    """Check plain tensors, and return their product, without autograd or autocast."""
    shape, (n_out, n_in) = x.shape, packed.shape
    if not shape or shape[-1] != n_in:
        raise OperandError(
            f"x has shape {tuple(shape)}, and the weight ({n_out}, {n_in}); the last dimension "
            f"of x must be {n_in}"
        )
    x = _checked("x", x, packed)
    if bias is not None:
        bias = _checked("the bias", bias, packed)
    if not torch_private.is_profiling():
        return _product(x, packed, bias)
    with torch.profiler.record_function(f"sparsekit::{packed.plan(math.prod(shape[:-1])).backend}"):
        return _product(x, packed, bias)


def _checked(name: str, tensor: Tensor, packed: PlannedWeight) -> Tensor:
    """The operand, once it is known to suit the weight and to have memory behind it."""
    if tensor.dtype is not packed.dtype or tensor.device != packed.device:
        raise _mismatch(name, tensor, packed)
    if torch_private.is_zero_tensor(tensor):  # a compiled graph can pass one on
        return torch.zeros(tensor.shape, dtype=tensor.dtype, device=tensor.device)
    check_memory(name, tensor)
    return tensor


def _product(x: Tensor, packed: PlannedWeight, bias: Tensor | None) -> Tensor:
    """Bring the operands into the form that a backend takes, and run it."""
    leading, n_out = x.shape[:-1], packed.shape[0]
    run, x = packed.run_for(leading), x.resolve_neg().contiguous()
    if bias is None or (is_row_major(bias) and bias.shape == (n_out,)):
        return run(x, bias)
    result = (*leading, n_out)
    sizes = zip(bias.shape[::-1], result[::-1], strict=False)
    if bias.ndim > len(result) or any(own not in (1, needed) for own, needed in sizes):
        raise OperandError(
            f"the bias has shape {tuple(bias.shape)}, and the result {result}; "
            f"give a bias of shape ({n_out},)"
        )
    if bias.ndim > 1:
        return run(x, None).add_(bias)
    return run(x, bias.resolve_neg().expand(n_out).clone(memory_format=torch.contiguous_format))


def _mismatch(name: str, tensor: Tensor, packed: PlannedWeight) -> OperandError:
    if tensor.device != packed.device:
        found, needed = f"on {tensor.device}", f"on {packed.device}"
        remedy = f".to({str(packed.device)!r})"
    else:
        found, needed = dtype_name(tensor.dtype), dtype_name(packed.dtype)
        remedy = f".to({packed.dtype})"
    return OperandError(f"{name} is {found} and the weight is {needed}; convert it with {remedy}")


def _known_route(x: Any, packed: PlannedWeight, bias: Any) -> Route | None:
    """The route that earlier operands like these took, if there is one."""
    try:
        route = packed.routes[x.shape, bias is None, get_num_threads()]
    except (KeyError, AttributeError, RuntimeError, TypeError):
        return None
    if not route.accepts(x, bias):
        return None
    packed.last_route = route
    return route


def _remember_route(x: Tensor, packed: PlannedWeight, bias: Tensor | None) -> None:
    """Let operands like these, which have passed the checks, skip them from now on."""
    operands = [x] if bias is None else [x, bias]
    fits = all(map(is_row_major, operands)) and (bias is None or bias.shape == packed.shape[:1])
    if fits and (is_like := torch_private.likeness(*operands)):
        route = Route(_acceptor(is_like, x, bias), packed.run_for(x.shape[:-1]))
        remember(packed.routes, (x.shape, bias is None, get_num_threads()), route)


def _acceptor(is_like: Check, x: Tensor, bias: Tensor | None) -> Check:
    """A test that other operands are like these, have their memory, and get as many threads.

    `is_like` would abort the process on a tensor that has no strides, so that is ruled out first.
    `check_memory` is written out, since a small layer would notice the calls.
    """
    kind, threads, size, x_bytes = type(x), get_num_threads(), x.itemsize, x.nbytes
    usual_bias, bias_bytes = bias, 0 if bias is None else bias.nbytes

    def without_bias(x: Tensor, bias: Tensor | None) -> bool:
        return (
            bias is None
            and type(x) is kind
            and x.layout is strided
            and not x.is_nested
            and is_like(x)
            and get_num_threads() == threads
            and x.untyped_storage().nbytes() >= x.storage_offset() * size + x_bytes
        )

    def with_bias(x: Tensor, bias: Tensor) -> bool:
        return (
            (bias is usual_bias or is_plain(bias))
            and type(x) is kind
            and x.layout is strided
            and not x.is_nested
            and is_like(x, bias)
            and get_num_threads() == threads
            and x.untyped_storage().nbytes() >= x.storage_offset() * size + x_bytes
            and bias.untyped_storage().nbytes() >= bias.storage_offset() * size + bias_bytes
        )

    return without_bias if bias is None else with_bias


def _any_requires_grad(*operands: Any) -> bool:
    """It is a loop, since a small layer would notice a generator."""
    with torch_private.without_subclass_functions():
        for operand in operands:  # noqa: SIM110
            if getattr(operand, "requires_grad", False):
                return True
        return False


def _has_tangent(tensor: Tensor | None) -> bool:
    return tensor is not None and forward_ad.unpack_dual(tensor).tangent is not None


def stock(x: Tensor, weight: Tensor, bias: Tensor | None, use: Use = AS_USUAL) -> Tensor:
    """torch's own dense product."""
    check_tensors(x, bias)
    if use.keep_pattern and torch.is_grad_enabled():
        weight = torch.where(weight != 0, weight, 0)
    return F.linear(x, use.orient(weight), bias)


def check_tensors(x: Any, bias: Any) -> None:
    operands = {"x": x} if bias is None else {"x": x, "the bias": bias}
    for name, operand in operands.items():
        if not isinstance(operand, Tensor):
            raise InvalidTypeError(
                f"{name} is of type {type(operand).__name__}; pass a tensor (matmul takes arrays)"
            )


def _dense(packed: PlannedWeight) -> Tensor:
    """The dense weight, for reading."""
    with unwatched():
        return packed.readable()


def _record(
    x: Tensor,
    packed: PlannedWeight,
    bias: Tensor | None,
    weight: Tensor | None,
    use: Use,
    is_cast: bool,
) -> Tensor:
    """The product, for autograd. x and the weight are saved in the forms that `F.linear` saves.

    That is x as a matrix, and if autocast would have cast them, copies that no write can reach.
    """
    is_copied, (n_out, n_in) = is_cast or weight is None, packed.shape
    if not _any_requires_grad(weight):  # then x is not saved at all
        return _Linear.apply(x, weight, bias, packed, use, is_copied, None)
    if is_cast:
        x = _checked("x", x, packed).clone()
    leading = x.shape[:-1]
    if x.ndim == 2 or x.shape[-1:] != (n_in,) or (bias is not None and bias.ndim > 1):
        return _Linear.apply(x, weight, bias, packed, use, is_copied, None)
    flat = _checked("x", x, packed).reshape(math.prod(leading), n_in)
    return _Linear.apply(flat, weight, bias, packed, use, is_copied, None).view(*leading, n_out)


def _record_on_route(
    x: Tensor,
    packed: PlannedWeight,
    bias: Tensor | None,
    weight: Tensor | None,
    use: Use,
    route: Route,
) -> Tensor:
    """`_record`, without the checks that a route has made already."""
    if x.ndim == 2 or not _any_requires_grad(weight):
        return _apply_directly(x, weight, bias, packed, use, weight is None, route.run)
    leading, (n_out, n_in) = x.shape[:-1], packed.shape
    rows = leading.numel()
    run = packed.run_for((rows,))
    y = _apply_directly(x.view(rows, n_in), weight, bias, packed, use, False, run)
    return y.view(*leading, n_out)


class _Linear(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        x: Tensor,
        weight: Tensor | None,
        bias: Tensor | None,
        packed: PlannedWeight,
        use: Use,
        is_copied: bool,
        run: Run | None,
    ) -> Tensor:
        """`run` is given if the operands are known to suit it."""
        gradients.save(ctx, x, weight, bias, use, is_copied)
        # Autograd forbids in-place operations on a view that is made in here, so y must not be one.
        if run is not None:
            y = run(x, bias)
            y = y.detach() if torch_private.is_view(y) else y
        elif torch_private.count_dispatch_modes():  # which must see the product, and may trace it
            y = stock(x, _dense(packed) if weight is None else weight, bias, use).clone()
        else:
            y = multiply(x, packed, bias).detach()
        ctx.copy = None
        if is_copied and ctx.needs_input_grad[0]:
            # Packed layouts never change. Only a layer's dense one can be lent, and written to.
            can_change = weight is not None and DENSE in packed.selection.backends
            ctx.copy = packed.to_dense() if can_change else packed
        return y

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        copied = _dense(ctx.copy) if isinstance(ctx.copy, PlannedWeight) else ctx.copy
        return *gradients.backward(ctx, grad, copied), None, None, None, None


_apply_directly = torch_private.direct_apply(_Linear)


def autocast_dtype(weight: PlannedWeight | Tensor) -> torch.dtype | None:
    """The dtype that autocast wants a product with this weight to have, if it wants any."""
    kind = weight.device.type
    applies = torch.is_autocast_enabled(kind) and weight.dtype is not torch.float64
    return torch.get_autocast_dtype(kind) if applies else None


def autocast_operands(
    x: Tensor, bias: Tensor | None, weight: PlannedWeight | Tensor
) -> tuple[Tensor, Tensor | None]:
    """x and the bias in the weight's dtype. Under autocast, only the result is rounded."""

    def cast(tensor: Tensor) -> Tensor:
        is_cast = tensor.is_floating_point() and tensor.dtype is not torch.float64
        return tensor.to(weight.dtype) if is_cast else tensor

    return cast(x), None if bias is None else cast(bias)
