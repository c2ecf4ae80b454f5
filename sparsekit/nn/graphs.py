"""The operators that stand for a packed weight in a compiled graph.

A graph sees only the weight's handle (see `handles.py`). So a write to the weight changes nothing
that was compiled, whatever it does to the pattern, and is still seen by the next call.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from .. import convolutions, dispatch, gradients, operands
from ..convolutions import Sliding
from ..host import torch_private
from ..options import AS_USUAL, Use
from ..weights.filters import is_channels_last
from .handles import storage_behind

_library = torch.library.Library("sparsekit", "DEF")
_library.define(
    "linear(Tensor x, Tensor weight, Tensor? bias, bool keep_pattern, bool transposed) -> Tensor"
)
SLIDING = "int[] stride, int[] padding, int[] dilation"
_library.define(
    f"convolution(Tensor x, Tensor weight, Tensor? bias, {SLIDING}, bool keep_pattern) -> Tensor"
)
for _schema in [
    f"packed_convolution(Tensor x, Tensor handle, Tensor? bias, {SLIDING}, SymInt[] shape, "
    "bool is_channels_last) -> Tensor",
    "packed_linear(Tensor x, Tensor handle, Tensor? bias, SymInt n_out) -> Tensor",
    "unpack(Tensor handle, SymInt[] shape, ScalarType dtype, Device device) -> Tensor",
]:
    _library.define(_schema, tags=(torch.Tag.cudagraph_unsafe,))  # a replay would miss a write

LINEAR = torch.ops.sparsekit.linear.default  # differentiable; a weight turns it into the next
PACKED_LINEAR = torch.ops.sparsekit.packed_linear.default
CONVOLUTION = torch.ops.sparsekit.convolution.default  # likewise
PACKED_CONVOLUTION = torch.ops.sparsekit.packed_convolution.default
UNPACK = torch.ops.sparsekit.unpack.default


def linear(x: Tensor, weight: Tensor, bias: Tensor | None, use: Use) -> Tensor:
    """`F.linear` with a packed weight, while it is being traced."""
    if x.is_nested or torch_private.is_exporting():  # an exported graph holds torch's own operator
        return dispatch.stock(x, weight, bias, use)
    if torch_private.are_transforms_active() or torch_private.is_forward_ad_active():
        return dispatch.stock(x, weight.clone(), bias, use)  # our operator has no rules for these
    dtype = operands.autocast_dtype(weight)
    if dtype is None:
        return LINEAR(x, weight, bias, use.keep_pattern, use.transposed)
    x, bias = operands.autocast_operands(x, bias, weight)
    return LINEAR(x, weight, bias, use.keep_pattern, use.transposed).to(dtype)


def _linear(
    x: Tensor, weight: Tensor, bias: Tensor | None, keep_pattern: bool, transposed: bool
) -> Tensor:
    return dispatch.stock(x, weight, bias, Use(False, transposed))


def _save(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    x, weight, bias, *use = inputs
    gradients.save(ctx, x, weight, bias, Use(*use))


def _backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
    return *gradients.backward(ctx, grad), None, None


def _packed_linear(x: Tensor, handle: Tensor, bias: Tensor | None, n_out: int) -> Tensor:
    storage = storage_behind(handle)
    with torch_private.without_autocast():
        packed = storage.packed
        if packed is not None:
            return dispatch.multiply(x, packed, bias)
        with storage.lock.current:
            return dispatch.multiply(x, storage.settle(), bias)


def convolution(
    x: Tensor, weight: Tensor, bias: Tensor | None, sliding: Sliding, use: Use
) -> Tensor:
    """A convolution with a packed weight, while it is being traced."""
    if torch_private.is_exporting():
        return convolutions.stock(x, weight, bias, sliding, use)
    if torch_private.are_transforms_active() or torch_private.is_forward_ad_active():
        return convolutions.stock(x, weight.clone(), bias, sliding, use)
    if x.ndim < weight.ndim:
        return convolution(x[None], weight, bias, sliding, use)[0]
    dtype = operands.autocast_dtype(weight)
    if dtype is None:
        return CONVOLUTION(x, weight, bias, *sliding, use.keep_pattern)
    x, bias = operands.autocast_operands(x, bias, weight)
    return CONVOLUTION(x, weight, bias, *sliding, use.keep_pattern).to(dtype)


def on_the_handle(x: Tensor, weight: Any, bias: Tensor | None, *settings: Any) -> Tensor:
    """Turn `CONVOLUTION` into `PACKED_CONVOLUTION`, which is told its result's shape and order."""
    sliding = sliding_of(settings)
    sides = convolutions.output_sides(x.shape[2:], weight.shape[2:], sliding)
    is_last = is_channels_last(x) or is_channels_last(weight)
    shape = [x.shape[0], weight.shape[0], *sides]
    return PACKED_CONVOLUTION(x, weight.handle, bias, *sliding, shape, is_last)


def sliding_of(settings: Sequence[Any]) -> Sliding:
    return Sliding._make(map(tuple, settings[:3]))


def _convolution(x: Tensor, weight: Tensor, bias: Tensor | None, *settings: Any) -> Tensor:
    return convolutions.stock(x, weight, bias, sliding_of(settings), AS_USUAL)


def _save_convolution(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    x, weight, bias, *settings, keep_pattern = inputs
    convolutions.save(ctx, x, weight, bias, sliding_of(settings), Use(keep_pattern))


def _convolution_backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
    return *convolutions.backward(ctx, grad), None, None, None, None


def _packed_convolution(x: Tensor, handle: Tensor, bias: Tensor | None, *settings: Any) -> Tensor:
    storage, sliding = storage_behind(handle), sliding_of(settings)
    with torch_private.without_autocast():
        if (packed := storage.packed) is not None:
            y = convolutions.convolve(x, packed, bias, sliding)
        else:
            with storage.lock.current:
                y = convolutions.convolve(x, storage.settle(), bias, sliding)
        if y is None:
            y = convolutions.stock(x, storage.read(), bias, sliding, AS_USUAL)
    return y.contiguous(memory_format=memory_format(is_last=settings[-1]))


def fake_linear(x: Tensor, *others: Any) -> Tensor:
    return x.new_empty(*x.shape[:-1], others[-1])


def fake_convolution(x: Tensor, *others: Any) -> Tensor:
    shape, is_last = others[-2:]
    return torch.empty(shape, dtype=x.dtype, device=x.device, memory_format=memory_format(is_last))


def memory_format(is_last: bool) -> torch.memory_format:
    return torch.channels_last if is_last else torch.contiguous_format


def _unpack(handle: Tensor, shape: list[int], dtype: torch.dtype, device: torch.device) -> Tensor:
    """A dense copy of the weight. A graph may reuse a result's memory, so it is never an alias."""
    return storage_behind(handle).read().clone(memory_format=torch.contiguous_format)


for _kernel in [_linear, _packed_linear, _convolution, _packed_convolution, _unpack]:
    _library.impl(_kernel.__name__.removeprefix("_"), _kernel, "CompositeExplicitAutograd")
torch.library.register_autograd(
    CONVOLUTION, _convolution_backward, setup_context=_save_convolution, lib=_library
)
torch.library.register_fake(PACKED_CONVOLUTION, fake_convolution, lib=_library)
torch.library.register_autograd(LINEAR, _backward, setup_context=_save, lib=_library)
torch.library.register_fake(PACKED_LINEAR, fake_linear, lib=_library)
torch.library.register_fake(
    UNPACK,
    lambda handle, shape, dtype, device: handle.new_empty(shape, dtype=dtype, device=device),
    lib=_library,
)
