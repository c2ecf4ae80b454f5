"""The operators of a compiled graph: a layer's product, attention, lookups and reordering.

A graph sees only a converted weight's handle (see `handles.py`). So a write to the weight changes
nothing that was compiled, whatever it does to the pattern, and is still seen by the next call.

A frozen weight's operator takes plain tensors, never waits for the device and keeps nothing, so a
CUDA graph can hold it. It has no derivative: where one is needed, the handle is used.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from ...backends.fusion import Fusion
from ...backends.transposing import in_format
from ...host import torch_private
from ...host.modes import is_recorded, may_trace_operators
from ...ops import dispatch, operands
from ...ops.attention import attend
from ...ops.convolution import Convolution
from ...ops.linear import LINEAR, Linear
from ...ops.planned import PlannedWeight
from ...options import Use
from ...weights.filters import is_channels_last
from ...weights.memory import memory_format
from ..frozen.flat import Flat, planned_for
from .handles import storage_behind

LayerOp = Linear | Convolution  # a graph holds one as its `settings`

_library = torch.library.Library("sparsekit", "DEF")
_OPERANDS = "Tensor x, Tensor weight, Tensor? bias, int[] settings"
_RESULT = "SymInt[] shape, bool is_channels_last"
_library.define(f"product({_OPERANDS}, bool keep_pattern, bool transposed) -> Tensor")
_library.define(f"frozen_product({_OPERANDS}, str description, {_RESULT}) -> Tensor")
_FUSION = "Tensor scale, Tensor? residual, bool rectifies"
_library.define(f"fused_product({_OPERANDS}, str description, {_FUSION}, {_RESULT}) -> Tensor")
_library.define(
    "frozen_rows(Tensor indices, Tensor weight, str description, int width, ScalarType dtype) "
    "-> Tensor"
)
_library.define(
    "attention(Tensor q, Tensor k, Tensor v, Tensor? mask, float scale, bool is_causal) -> Tensor"
)
_library.define("reordered(Tensor images, bool is_channels_last) -> Tensor")
for _schema in [
    f"packed_product({_OPERANDS}, {_RESULT}) -> Tensor",
    "unpack(Tensor handle, SymInt[] shape, ScalarType dtype, Device device) -> Tensor",
]:
    _library.define(_schema, tags=(torch.Tag.cudagraph_unsafe,))  # a replay would miss a write

PRODUCT = torch.ops.sparsekit.product.default  # differentiable; a weight turns it into the next
PACKED_PRODUCT = torch.ops.sparsekit.packed_product.default
FROZEN_PRODUCT = torch.ops.sparsekit.frozen_product.default
FUSED_PRODUCT = torch.ops.sparsekit.fused_product.default
FROZEN_ROWS = torch.ops.sparsekit.frozen_rows.default
ATTENTION = torch.ops.sparsekit.attention.default
REORDERED = torch.ops.sparsekit.reordered.default
UNPACK = torch.ops.sparsekit.unpack.default


def product(op: LayerOp, x: Tensor, weight: Tensor, bias: Tensor | None, use: Use) -> Tensor:
    """A converted layer's product, while it is being traced."""
    if x.is_nested or torch_private.is_exporting():  # an exported graph holds torch's own operator
        return op.stock(x, weight, bias, use)
    if torch_private.are_transforms_active() or torch_private.is_forward_ad_active():
        return op.stock(x, weight.clone(), bias, use)  # our operator has no rules for these
    x, bias, finish = _for_autocast(x, weight, bias)
    return finish(PRODUCT(x, weight, bias, op.settings, use.keep_pattern, use.transposed))


def may_be_frozen(x: Tensor, bias: Tensor | None) -> bool:
    """Whether a frozen layer that is being traced may use `frozen_product`."""
    if is_recorded(x, bias):
        return False
    return not x.is_nested and may_trace_operators()


def frozen_product(op: LayerOp, x: Tensor, weight: Flat, bias: Tensor | None) -> Tensor:
    x, bias, finish = _for_autocast(x, weight, bias)
    result = op.result(x, weight.shape, weight.is_channels_last)
    return finish(FROZEN_PRODUCT(x, weight.data, bias, op.settings, weight.description, *result))


def fused_product(op: Convolution, x: Tensor, weight: Flat, bias: Tensor, fusion: Fusion) -> Tensor:
    """A frozen convolution with what follows it, whether or not it is being traced."""
    if not torch.compiler.is_compiling():
        return op.fused(x, planned_for(weight.data, weight.description), bias, fusion)
    result = op.result(x, weight.shape, weight.is_channels_last)
    return FUSED_PRODUCT(x, weight.data, bias, op.settings, weight.description, *fusion, *result)


def frozen_rows(indices: Tensor, weight: Flat) -> Tensor:
    """Likewise, some rows of a frozen weight."""
    call = FROZEN_ROWS if torch.compiler.is_compiling() else _frozen_rows
    return call(indices, weight.data, weight.description, weight.shape[1], weight.dtype)


def attention(
    q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None, scale: float, is_causal: bool
) -> Tensor:
    """Likewise, attention for operands that our kernels take."""
    call = ATTENTION if torch.compiler.is_compiling() else _attention
    return call(q, k, v, mask, scale, is_causal)


def reordered(images: Tensor, is_last: bool) -> Tensor:
    """Likewise, images in a memory format. Inductor cannot merge this copy with another kernel."""
    if torch.compiler.is_compiling():
        return REORDERED(images, is_last)
    order = memory_format(is_last)
    return in_format(images, order).to(memory_format=order)  # for the strides of sides of 1


def on_the_handle(
    x: Tensor, weight: Any, bias: Tensor | None, settings: list[int], _: bool, transposed: bool
) -> Tensor:
    """Turn `PRODUCT` into `PACKED_PRODUCT`, which is told its result's shape and order."""
    shape = weight.shape[::-1] if transposed else weight.shape
    result = _op(settings).result(x, shape, is_channels_last(weight))
    return PACKED_PRODUCT(x, weight.handle, bias, settings, *result)


def _for_autocast(
    x: Tensor, weight: operands.Described, bias: Tensor | None
) -> tuple[Tensor, Tensor | None, Callable[[Tensor], Tensor]]:
    """The operands in the weight's dtype, and what gives the result autocast's."""
    dtype = operands.autocast_dtype(weight)
    if dtype is None:
        return x, bias, lambda y: y
    return *operands.autocast_operands(x, bias, weight), lambda y: y.to(dtype)


def _op(settings: Sequence[int]) -> LayerOp:
    return _convolution_op(tuple(settings)) if settings else LINEAR


@functools.cache
def _convolution_op(settings: tuple[int, ...]) -> Convolution:
    count = len(settings) // 3
    return Convolution(*(settings[i : i + count] for i in (0, count, 2 * count)))


def _product(x: Tensor, weight: Tensor, bias: Tensor | None, settings: Any, *use: bool) -> Tensor:
    return _op(settings).stock(x, weight, bias, Use(transposed=use[1]))


def _save(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    x, weight, bias, settings, *use = inputs
    ctx.op = _op(settings)
    ctx.op.save(ctx, x, None, bias, weight, Use(*use))


def _backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
    return *ctx.op.backward(ctx, grad), None, None, None


def _packed_product(x: Tensor, handle: Tensor, *others: Any) -> Tensor:
    return storage_behind(handle).run(lambda planned: _multiply(x, planned, *others))


def _frozen_product(
    x: Tensor, data: Tensor, bias: Tensor | None, settings: Any, description: str, *result: Any
) -> Tensor:
    return _multiply(x, planned_for(data, description), bias, settings, *result)


def _fused_product(
    x: Tensor, data: Tensor, bias: Tensor, settings: Any, description: str, *others: Any
) -> Tensor:
    constants, fusion = (tuple(settings), description, others[-1]), Fusion(*others[:3])
    return fused_convolution(x, data, bias.contiguous(), fusion, *constants)


def fused_convolution(
    x: Tensor,
    data: Tensor,
    bias: Tensor,
    fusion: Fusion,
    settings: tuple[int, ...],
    description: str,
    is_last: bool,
) -> Tensor:
    y = _convolution_op(settings).fused(x, planned_for(data, description), bias, fusion)
    return y.contiguous(memory_format=memory_format(is_last))


def _frozen_rows(indices: Tensor, data: Tensor, description: str, *_: Any) -> Tensor:
    return planned_for(data, description).lookup(indices)  # type: ignore[misc]


def _fake_rows(indices: Tensor, _: Tensor, __: str, width: int, dtype: torch.dtype) -> Tensor:
    return indices.new_empty(*indices.shape, width, dtype=dtype)


def _attention(q: Tensor, *others: Any) -> Tensor:
    return attend(q, *others, _fake_attention(q))  # type: ignore[call-arg]


def _fake_attention(q: Tensor, *_: Any) -> Tensor:
    batch, heads, queries, width = q.shape
    return q.new_empty(batch, queries, heads, width)


def _reordered(images: Tensor, is_last: bool) -> Tensor:
    result = in_format(images, memory_format(is_last))
    return _fake_reordered(images, is_last).copy_(images) if result is images else result


def _fake_reordered(images: Tensor, is_last: bool) -> Tensor:
    return _fake_product(images, images.shape, is_last)


def _multiply(
    x: Tensor, planned: PlannedWeight, bias: Tensor | None, settings: Any, _: Any, is_last: bool
) -> Tensor:
    if torch_private.is_any_autocast_enabled():
        with torch_private.without_autocast():
            y = dispatch.multiply(_op(settings), x, planned, bias)
    else:
        y = dispatch.multiply(_op(settings), x, planned, bias)
    return y.contiguous(memory_format=memory_format(is_last)) if settings else y


def _fake_product(x: Tensor, *others: Any) -> Tensor:
    shape, is_last = others[-2:]
    return torch.empty(shape, dtype=x.dtype, device=x.device, memory_format=memory_format(is_last))


def _unpack(handle: Tensor, shape: list[int], dtype: torch.dtype, device: torch.device) -> Tensor:
    """A dense copy of the weight. A graph may reuse a result's memory, so it is never an alias."""
    return storage_behind(handle).read().clone(memory_format=torch.contiguous_format)


_PRODUCTS = _product, _packed_product, _frozen_product, _fused_product
for _kernel in [*_PRODUCTS, _frozen_rows, _attention, _reordered, _unpack]:
    _library.impl(_kernel.__name__.removeprefix("_"), _kernel, "CompositeExplicitAutograd")
torch.library.register_autograd(PRODUCT, _backward, setup_context=_save, lib=_library)
torch.library.register_fake(PACKED_PRODUCT, _fake_product, lib=_library)
torch.library.register_fake(FROZEN_PRODUCT, _fake_product, lib=_library)
torch.library.register_fake(FUSED_PRODUCT, _fake_product, lib=_library)
torch.library.register_fake(FROZEN_ROWS, _fake_rows, lib=_library)
torch.library.register_fake(ATTENTION, _fake_attention, lib=_library)
torch.library.register_fake(REORDERED, _fake_reordered, lib=_library)
torch.library.register_fake(
    UNPACK,
    lambda handle, shape, dtype, device: handle.new_empty(shape, dtype=dtype, device=device),
    lib=_library,
)
