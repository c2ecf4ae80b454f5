"""Call a packed weight from torch: check the operands, then take the direct route if it is safe."""

import contextlib
import math
from collections.abc import Iterator
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.autograd import forward_ad

from .errors import InvalidTypeError, OperandError
from .matrix import dtype_name
from .packed import PackedWeight, remember
from .shortcuts import likeness

_PLAIN = (Tensor, torch.nn.Parameter)


def is_watched() -> bool:
    """Whether torch is tracing or transforming operations, and so would miss a kernel's work."""
    return (
        torch._C._are_functorch_transforms_active()
        or torch._C._len_torch_dispatch_stack() > 0
        or torch._C._is_tracing()
        or forward_ad._current_level >= 0
    )


def is_direct(x: Any, bias: Any) -> bool:
    """Whether a backend may be handed these operands."""
    return is_plain(x) and (bias is None or is_plain(bias)) and not is_watched()


def is_plain(tensor: Any) -> bool:
    """Whether its data pointer and strides say all about it."""
    return type(tensor) in _PLAIN and tensor.layout is torch.strided and not tensor.is_nested


def multiply(x: Tensor, packed: PackedWeight, bias: Tensor | None) -> Tensor:
    """The product of plain tensors, without autograd or autocast."""
    shape, (n_out, n_in) = x.shape, packed.shape
    if not shape or shape[-1] != n_in:
        raise OperandError(
            f"x has shape {tuple(shape)}, and the weight ({n_out}, {n_in}); the last dimension "
            f"of x must be {n_in}"
        )
    if x.dtype is not packed.dtype or x.device != packed.device:
        raise mismatch("x", x, packed)
    run, x = packed._run(shape[:-1]), x.resolve_neg().contiguous()
    if bias is None:
        return run(x, None)
    if bias.dtype is not packed.dtype or bias.device != packed.device:
        raise mismatch("the bias", bias, packed)
    if _is_ready(bias) and bias.shape == (n_out,):
        return run(x, bias)
    result = (*shape[:-1], n_out)
    if bias.ndim > len(result) or any(
        b not in (1, y) for b, y in zip(bias.shape[::-1], result[::-1], strict=False)
    ):
        raise OperandError(
            f"the bias has shape {tuple(bias.shape)}, and the result {result}; "
            f"give a bias of shape ({n_out},)"
        )
    if bias.ndim > 1:
        return run(x, None).add_(bias)
    return run(x, bias.resolve_neg().expand(n_out).clone(memory_format=torch.contiguous_format))


def mismatch(name: str, tensor: Tensor, packed: PackedWeight) -> OperandError:
    if tensor.device != packed.device:
        found, needed = f"on {tensor.device}", f"on {packed.device}"
        remedy = f".to({str(packed.device)!r})"
    else:
        found, needed, remedy = (
            dtype_name(tensor.dtype),
            dtype_name(packed.dtype),
            f".to({packed.dtype})",
        )
    return OperandError(f"{name} is {found} and the weight is {needed}; convert it with {remedy}")


def apply(
    x: Tensor,
    packed: PackedWeight,
    bias: Tensor | None,
    weight: Tensor | None = None,
    keep_pattern: bool = False,
) -> Tensor:
    """`F.linear` with a packed weight. `weight` is the tensor that gets its gradient, if any."""
    recording = torch.is_grad_enabled() and _any_requires_grad(x, bias, weight)
    if not recording and forward_ad._current_level < 0:
        # The hot path: operands like some that were checked before go straight to their backend.
        try:
            is_like, run = packed._routes[x.shape, bias is None, torch.get_num_threads()]
        except (KeyError, AttributeError, RuntimeError, TypeError):
            pass
        else:
            if is_like(x) if bias is None else is_like(x, bias):
                return run(x, bias)
    if not is_direct(x, bias):
        if weight is not None and torch._C._is_tracing():
            raise OperandError(
                "torch.jit.trace would keep a packed weight, which it cannot save; trace the "
                "layer's to_linear() instead"
            )
        return stock(x, dense(packed) if weight is None else weight, bias, keep_pattern)
    if torch._C._is_any_autocast_enabled() and (dtype := _autocast_dtype(packed)):
        with torch.autocast(packed.device.type, enabled=False):
            x, bias = _castable(x, packed), bias if bias is None else _castable(bias, packed)
            return apply(x, packed, bias, weight, keep_pattern).to(dtype)
    if recording:
        return _Linear.apply(x, weight, bias, packed, keep_pattern)
    y = multiply(x, packed, bias)
    _remember_route(x, packed, bias)
    return y


def _remember_route(x: Tensor, packed: PackedWeight, bias: Tensor | None) -> None:
    """These operands have passed the checks. Unless they had to be copied, their like will too."""
    operands = [x] if bias is None else [x, bias]
    fits = all(map(_is_ready, operands)) and (bias is None or bias.shape == packed.shape[:1])
    if fits and (is_like := likeness(*operands)):
        key = x.shape, bias is None, torch.get_num_threads()
        remember(packed._routes, key, (is_like, packed._run(x.shape[:-1])))


def _is_ready(tensor: Tensor) -> bool:
    return tensor.is_contiguous() and not tensor.is_neg()


def _any_requires_grad(*operands: Any) -> bool:
    with torch._C.DisableTorchFunctionSubclass():
        return any(getattr(operand, "requires_grad", False) for operand in operands)


def stock(x: Tensor, weight: Tensor, bias: Tensor | None, keep_pattern: bool = False) -> Tensor:
    """torch's own dense product."""
    check_tensors(x, bias)
    if keep_pattern and torch.is_grad_enabled():
        weight = torch.where(weight != 0, weight, 0)
    return F.linear(x, weight, bias)


def check_tensors(x: Any, bias: Any) -> None:
    for name, operand in [("x", x)] + ([] if bias is None else [("the bias", bias)]):
        if not isinstance(operand, Tensor):
            raise InvalidTypeError(
                f"{name} is of type {type(operand).__name__}; pass a tensor (matmul takes arrays)"
            )


def dense(packed: PackedWeight) -> Tensor:
    """The dense weight, for reading."""
    with unwatched():
        return packed._readable()


@contextlib.contextmanager
def unwatched() -> Iterator[None]:
    """Packing and unpacking need real, ordinary tensors, whatever mode the caller is in."""
    tracing = torch._C._get_tracing_state()
    if tracing is not None:
        torch._C._set_tracing_state(None)  # type: ignore[attr-defined]
    try:
        with (
            torch.inference_mode(False),
            torch.no_grad(),
            torch._C._DisableFuncTorch(),
            torch._C._DisableTorchDispatch(),
        ):
            yield
    finally:
        if tracing is not None:
            torch._C._set_tracing_state(tracing)  # type: ignore[attr-defined]


class _Linear(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        x: Tensor,
        weight: Tensor | None,
        bias: Tensor | None,
        packed: PackedWeight,
        keep_pattern: bool,
    ) -> Tensor:
        ctx.keep_pattern = keep_pattern
        ctx.save_for_backward(x if ctx.needs_input_grad[1] else None, weight)
        ctx.packed = packed if weight is None else None
        ctx.bias_shape = None if bias is None else bias.shape
        # Detached, since autograd forbids in-place operations on a view that is made in here.
        return multiply(x, packed, bias).detach()

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        x, weight = ctx.saved_tensors
        for_x, for_weight, for_bias = ctx.needs_input_grad[:3]
        rows = math.prod(grad.shape[:-1])
        flat, grad_x, grad_weight = grad.reshape(rows, grad.shape[-1]), None, None
        if for_x:
            grad_x = flat.mm(dense(ctx.packed) if weight is None else weight)
            grad_x = grad_x.view(*grad.shape[:-1], grad_x.shape[-1])
        if for_weight:
            grad_weight = flat.T.mm(x.reshape(rows, x.shape[-1]))
            if ctx.keep_pattern:
                grad_weight = grad_weight.masked_fill(weight == 0, 0)
        return (
            grad_x,
            grad_weight,
            grad.sum_to_size(ctx.bias_shape) if for_bias else None,
            None,
            None,
        )


def _autocast_dtype(packed: PackedWeight) -> torch.dtype | None:
    kind = packed.device.type
    applies = torch.is_autocast_enabled(kind) and packed.dtype is not torch.float64
    return torch.get_autocast_dtype(kind) if applies else None


def _castable(tensor: Tensor, packed: PackedWeight) -> Tensor:
    """Under autocast the product runs in the weight's own dtype, and only the result is rounded."""
    is_cast = tensor.is_floating_point() and tensor.dtype is not torch.float64
    return tensor.to(packed.dtype) if is_cast else tensor
