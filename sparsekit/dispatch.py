"""Call a planned weight from torch: check the operands, and choose the route to the product.

There are three routes. Operands like earlier ones go straight to their backend. Others are checked
first. Both are recorded for autograd if need be. What no kernel can take goes to torch.
"""

import math
from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, get_num_threads, is_grad_enabled, strided

from . import companions, gradients
from .backends.contract import Run
from .backends.registry import DENSE
from .backends.transposing import row_major
from .errors import OperandError
from .host import torch_private
from .host.modes import needs_torchs_rules, unwatched
from .host.torch_private import Check, is_instrumented
from .matrices import linear as with_entries
from .operands import (
    autocast_dtype,
    autocast_operands,
    check_bias,
    check_tensors,
    check_width,
    checked,
)
from .options import AS_USUAL, Use
from .planned import PlannedWeight, Route, remember
from .weights.memory import is_plain, is_row_major


def apply(
    x: Tensor,
    packed: PlannedWeight,
    bias: Tensor | None,
    weight: Tensor | None = None,
    use: Use = AS_USUAL,
) -> Tensor:
    """`F.linear` with a packed weight. `weight` is the tensor that gets its gradient, if any."""
    packed.was_read = False
    recording = is_grad_enabled() and any_requires_grad(x, bias, weight)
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
        return _by_torch(x, packed, bias, weight, use)
    if torch_private.is_any_autocast_enabled() and (dtype := autocast_dtype(packed)):
        with torch.autocast(packed.device.type, enabled=False):
            x, bias = autocast_operands(x, bias, packed)
            run = _Autocast(packed, dtype) if _is_for_autocast(x, packed, dtype) else None
            if recording:
                return _record(x, packed, bias, weight, use, dtype != packed.dtype, run).to(dtype)
            return run(x, bias) if run else apply(x, packed, bias, weight, use).to(dtype)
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
    if needs_torchs_rules(x, weight, bias) or not torch_private.has_storage(x):
        return False
    if torch_private.count_dispatch_modes() == 0:
        return True
    return torch.is_grad_enabled() and any_requires_grad(x, bias, weight)


def _is_for_autocast(x: Tensor, packed: PlannedWeight, dtype: torch.dtype) -> bool:
    """Whether the product is `F.linear`'s, which autocast can put on tensor cores or AMX."""
    if dtype is packed.dtype or packed.arrived_sparse or torch_private.count_dispatch_modes():
        return False
    return packed.plan(math.prod(x.shape[:-1])).backend == DENSE.name


@dataclass(frozen=True)
class _Autocast:
    """The `Run` of a dense weight under autocast: every operand is rounded first."""

    packed: PlannedWeight
    dtype: torch.dtype

    def __call__(self, x: Tensor, bias: Tensor | None) -> Tensor:
        packed, dtype = self.packed, self.dtype
        check_width(x, packed)
        if bias is not None:
            check_bias(bias, (*x.shape[:-1], packed.shape[0]))
            bias = checked("the bias", bias, packed).to(dtype)
        return F.linear(checked("x", x, packed).to(dtype), packed.readable().to(dtype), bias)


def multiply(x: Tensor, packed: PlannedWeight, bias: Tensor | None) -> Tensor:
    """Check plain tensors, and return their product, without autograd or autocast."""
    check_width(x, packed)
    x = checked("x", x, packed)
    if bias is not None:
        bias = checked("the bias", bias, packed)
    if not torch_private.is_profiling():
        return _product(x, packed, bias)
    backend = packed.plan(math.prod(x.shape[:-1])).backend
    with torch.profiler.record_function(f"sparsekit::{backend}"):
        return _product(x, packed, bias)


def _product(x: Tensor, packed: PlannedWeight, bias: Tensor | None) -> Tensor:
    """Bring the operands into the form that a backend takes, and run it."""
    leading, n_out = x.shape[:-1], packed.shape[0]
    run, x = packed.run_for(leading), row_major(x)
    if bias is None or (is_row_major(bias) and bias.shape == (n_out,)):
        return run(x, bias)
    check_bias(bias, (*leading, n_out))
    if bias.ndim > 1:
        return run(x, None).add_(bias)
    return run(x, bias.resolve_neg().expand(n_out).clone(memory_format=torch.contiguous_format))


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
    if fits and (accepts := acceptor(x, bias)):
        route = Route(accepts, packed.run_for(x.shape[:-1]))
        remember(packed.routes, (x.shape, bias is None, get_num_threads()), route)


def acceptor(x: Tensor, bias: Tensor | None) -> Check | None:
    """A test that other operands are like these, have their memory, and get as many threads.

    `is_like` would abort the process on a tensor that has no strides, so that is ruled out first.
    `check_memory` is written out, since a small layer would notice the calls.
    """
    is_like = torch_private.likeness(*([x] if bias is None else [x, bias]))
    if is_like is None:
        return None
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


def any_requires_grad(*operands: Any) -> bool:
    """It is a loop, since a small layer would notice a generator."""
    with torch_private.without_subclass_functions():
        for operand in operands:  # noqa: SIM110
            if getattr(operand, "requires_grad", False):
                return True
        return False


def stock(x: Tensor, weight: Tensor, bias: Tensor | None, use: Use = AS_USUAL) -> Tensor:
    """torch's own dense product."""
    check_tensors(x, bias)
    if use.keep_pattern and torch.is_grad_enabled():
        weight = torch.where(weight != 0, weight, 0)
    return F.linear(x, use.orient(weight), bias)


def _by_torch(
    x: Tensor, packed: PlannedWeight, bias: Tensor | None, weight: Tensor | None, use: Use
) -> Tensor:
    """The product in torch's own operations. A sparse matrix stays sparse."""
    if weight is None and packed.arrived_sparse:
        return with_entries.linear(x, companions.entries(packed), bias)
    return stock(x, _dense(packed) if weight is None else weight, bias, use)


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
    run: Run | None = None,
) -> Tensor:
    """The product, for autograd. x and the weight are saved in the forms that `F.linear` saves.

    That is x as a matrix, and if autocast would have cast them, copies that no write can reach.
    """
    is_copied, (n_out, n_in) = is_cast or weight is None, packed.shape
    if not any_requires_grad(weight):  # then x is not saved at all
        return _Linear.apply(x, weight, bias, packed, use, is_copied, run)
    if is_cast:
        x = checked("x", x, packed).clone()
    leading = x.shape[:-1]
    if x.ndim == 2 or x.shape[-1:] != (n_in,) or (bias is not None and bias.ndim > 1):
        return _Linear.apply(x, weight, bias, packed, use, is_copied, run)
    flat = checked("x", x, packed).reshape(math.prod(leading), n_in)
    return _Linear.apply(flat, weight, bias, packed, use, is_copied, run).view(*leading, n_out)


def _record_on_route(
    x: Tensor,
    packed: PlannedWeight,
    bias: Tensor | None,
    weight: Tensor | None,
    use: Use,
    route: Route,
) -> Tensor:
    """`_record`, without the checks that a route has made already."""
    if x.ndim == 2 or not any_requires_grad(weight):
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
        """`run` is given if the operands are known to suit it, or if it checks them."""
        gradients.save(ctx, x, weight, bias, use, is_copied)
        # Autograd forbids in-place operations on a view that is made in here, so y must not be one.
        if run is not None:
            y = run(x, bias)
            y = y.detach() if torch_private.may_be_view(y) else y
        elif torch_private.count_dispatch_modes():  # which must see the product, and may trace it
            y = _by_torch(x, packed, bias, weight, use).clone()
        else:
            y = multiply(x, packed, bias).detach()
        ctx.copy, ctx.cast = None, run.dtype if type(run) is _Autocast else None
        if is_copied and ctx.needs_input_grad[0]:
            # Packed layouts never change. Only a layer's dense one can be lent, and written to.
            can_change = weight is not None and DENSE in packed.selection.backends
            ctx.copy = packed.to_dense() if can_change else packed
        return y

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        packed = ctx.copy
        if isinstance(packed, PlannedWeight) and packed.arrived_sparse and ctx.weight is None:
            with torch_private.without_autocast():
                grad_x = apply(grad, companions.transposed(packed), None)
            return grad_x, None, gradients.of_bias(ctx, grad), None, None, None, None
        if ctx.cast is None:
            return *gradients.backward(ctx, grad, packed), None, None, None, None
        with torch.autocast(grad.device.type, ctx.cast, cache_enabled=False):
            return *gradients.backward(ctx, grad, packed), None, None, None, None


_apply_directly = torch_private.direct_apply(_Linear)
