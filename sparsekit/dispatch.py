"""Call a packed weight from torch: check the operands, then take the direct route if it is safe."""

import contextlib
import functools
import math
import sys
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple, TypeVar, cast

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.autograd import forward_ad
from torch.utils._python_dispatch import _disable_current_modes

from .errors import InvalidTypeError, OperandError
from .host.torch_private import likeness
from .planned import PlannedWeight, remember
from .weights.matrix import dtype_name

Function = TypeVar("Function", bound=Callable[..., Any])

_PLAIN = (Tensor, torch.nn.Parameter)


class Use(NamedTuple):
    """How a layer uses its weight."""

    keep_pattern: bool = False  # its gradient is masked
    transposed: bool = False  # it is stored as (in, out)

    def orient(self, matrix: Tensor) -> Tensor:
        """From the stored order to (out, in), or back."""
        return matrix.T if self.transposed else matrix


AS_USUAL = Use()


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


def multiply(x: Tensor, packed: PlannedWeight, bias: Tensor | None) -> Tensor:
    """The product of plain tensors, without autograd or autocast."""
    shape, (n_out, n_in) = x.shape, packed.shape
    if not shape or shape[-1] != n_in:
        raise OperandError(
            f"x has shape {tuple(shape)}, and the weight ({n_out}, {n_in}); the last dimension "
            f"of x must be {n_in}"
        )
    if x.dtype is not packed.dtype or x.device != packed.device:
        raise mismatch("x", x, packed)
    run, x = packed.run_for(shape[:-1]), x.resolve_neg().contiguous()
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


def mismatch(name: str, tensor: Tensor, packed: PlannedWeight) -> OperandError:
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
    packed: PlannedWeight,
    bias: Tensor | None,
    weight: Tensor | None = None,
    use: Use = AS_USUAL,
) -> Tensor:
    """`F.linear` with a packed weight. `weight` is the tensor that gets its gradient, if any."""
    recording = torch.is_grad_enabled() and _any_requires_grad(x, bias, weight)
    if not recording and forward_ad._current_level < 0:
        # The hot path: operands like some that were checked before go straight to their backend.
        try:
            is_like, run = packed.routes[x.shape, bias is None, torch.get_num_threads()]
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
        return stock(x, dense(packed) if weight is None else weight, bias, use)
    if torch._C._is_any_autocast_enabled() and (dtype := autocast_dtype(packed)):
        with torch.autocast(packed.device.type, enabled=False):
            x, bias = autocast(x, packed), bias if bias is None else autocast(bias, packed)
            return apply(x, packed, bias, weight, use).to(dtype)
    if recording:
        return _Linear.apply(x, weight, bias, packed, use)
    y = multiply(x, packed, bias)
    _remember_route(x, packed, bias)
    return y


def _remember_route(x: Tensor, packed: PlannedWeight, bias: Tensor | None) -> None:
    """These operands have passed the checks. Unless they had to be copied, their like will too."""
    operands = [x] if bias is None else [x, bias]
    fits = all(map(_is_ready, operands)) and (bias is None or bias.shape == packed.shape[:1])
    if fits and (is_like := likeness(*operands)):
        key = x.shape, bias is None, torch.get_num_threads()
        remember(packed.routes, key, (is_like, packed.run_for(x.shape[:-1])))


def _is_ready(tensor: Tensor) -> bool:
    return tensor.is_contiguous() and not tensor.is_neg()


def _any_requires_grad(*operands: Any) -> bool:
    with torch._C.DisableTorchFunctionSubclass():
        return any(getattr(operand, "requires_grad", False) for operand in operands)


def stock(x: Tensor, weight: Tensor, bias: Tensor | None, use: Use = AS_USUAL) -> Tensor:
    """torch's own dense product."""
    check_tensors(x, bias)
    if use.keep_pattern and torch.is_grad_enabled():
        weight = torch.where(weight != 0, weight, 0)
    return F.linear(x, use.orient(weight), bias)


def check_tensors(x: Any, bias: Any) -> None:
    for name, operand in [("x", x)] + ([] if bias is None else [("the bias", bias)]):
        if not isinstance(operand, Tensor):
            raise InvalidTypeError(
                f"{name} is of type {type(operand).__name__}; pass a tensor (matmul takes arrays)"
            )


def dense(packed: PlannedWeight) -> Tensor:
    """The dense weight, for reading."""
    with unwatched():
        return packed.readable()


@contextlib.contextmanager
def unwatched() -> Iterator[None]:
    """Packing and unpacking need real, ordinary tensors, whatever mode the caller is in."""
    tracing = torch._C._get_tracing_state()
    if tracing is not None:
        torch._C._set_tracing_state(None)  # type: ignore[attr-defined]
    has_modes = torch._C._len_torch_dispatch_stack() > 0  # not dispatch itself: 2:4 tensors need it
    modes_off = _disable_current_modes() if has_modes else contextlib.nullcontext()
    try:
        with (
            torch.inference_mode(False),
            torch.no_grad(),
            torch._C._DisableFuncTorch(),
            modes_off,
        ):
            yield
    finally:
        if tracing is not None:
            torch._C._set_tracing_state(tracing)  # type: ignore[attr-defined]


def uncompiled(function: Function) -> Function:
    """After a graph break, torch.compile would go on to compile every function that this calls."""
    disabled = torch._disable_dynamo(function)  # whose first call imports the compiler

    @functools.wraps(function)
    def call(*args: Any, **kwargs: Any) -> Any:
        return (disabled if "torch._dynamo" in sys.modules else function)(*args, **kwargs)

    return cast(Function, call)


class _Linear(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        x: Tensor,
        weight: Tensor | None,
        bias: Tensor | None,
        packed: PlannedWeight,
        use: Use,
    ) -> Tensor:
        save_for_gradients(ctx, x, weight, bias, use)
        ctx.packed = packed if weight is None else None
        # Detached, since autograd forbids in-place operations on a view that is made in here.
        return multiply(x, packed, bias).detach()

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        return *gradients(ctx, grad, ctx.packed), None, None


def save_for_gradients(
    ctx: Any, x: Tensor, weight: Tensor | None, bias: Tensor | None, use: Use
) -> None:
    ctx.save_for_backward(x if weight is not None and weight.requires_grad else None, weight)
    ctx.use, ctx.bias_shape = use, None if bias is None else bias.shape


def gradients(
    ctx: Any, grad: Tensor, packed: PlannedWeight | None = None
) -> tuple[Tensor | None, Tensor | None, Tensor | None]:
    """For x, the weight and the bias. `packed` stands in where no weight was saved."""
    x, weight = ctx.saved_tensors
    for_x, for_weight = ctx.needs_input_grad[:2]
    for_bias = ctx.bias_shape is not None and ctx.needs_input_grad[2]
    rows = math.prod(grad.shape[:-1])
    flat, grad_x, grad_weight = grad.reshape(rows, grad.shape[-1]), None, None
    if for_x:
        values = weight if packed is None else dense(packed)
        # A view of a packed weight would borrow it, so the other operand is transposed.
        grad_x = values.mm(flat.T).T if ctx.use.transposed else flat.mm(values)
        grad_x = grad_x.reshape(*grad.shape[:-1], grad_x.shape[-1])
    if for_weight:
        inputs = x.reshape(rows, x.shape[-1])
        grad_weight = inputs.T.mm(flat) if ctx.use.transposed else flat.T.mm(inputs)
        if ctx.use.keep_pattern:
            grad_weight = grad_weight.masked_fill(weight == 0, 0)
    return grad_x, grad_weight, grad.sum_to_size(ctx.bias_shape) if for_bias else None


def autocast_dtype(weight: PlannedWeight | Tensor) -> torch.dtype | None:
    kind = weight.device.type
    applies = torch.is_autocast_enabled(kind) and weight.dtype is not torch.float64
    return torch.get_autocast_dtype(kind) if applies else None


def autocast(tensor: Tensor, weight: PlannedWeight | Tensor) -> Tensor:
    """Under autocast the product runs in the weight's own dtype, and only the result is rounded."""
    is_cast = tensor.is_floating_point() and tensor.dtype is not torch.float64
    return tensor.to(weight.dtype) if is_cast else tensor
