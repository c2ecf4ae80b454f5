"""The operators that stand for a packed weight in a compiled graph.

A graph sees only the weight's handle (see `handles.py`). So a write to the weight changes nothing
that was compiled, whatever it does to the pattern, and is still seen by the next call.
"""

from typing import Any

import torch
from torch import Tensor

from .. import dispatch, gradients, operands
from ..host import torch_private
from ..options import Use
from .handles import storage_behind

_library = torch.library.Library("sparsekit", "DEF")
_library.define(
    "linear(Tensor x, Tensor weight, Tensor? bias, bool keep_pattern, bool transposed) -> Tensor"
)
for _schema in [
    "packed_linear(Tensor x, Tensor handle, Tensor? bias, SymInt n_out) -> Tensor",
    "unpack(Tensor handle, SymInt[] shape, ScalarType dtype, Device device) -> Tensor",
]:
    _library.define(_schema, tags=(torch.Tag.cudagraph_unsafe,))  # a replay would miss a write

LINEAR = torch.ops.sparsekit.linear.default  # differentiable; a weight turns it into the next
PACKED_LINEAR = torch.ops.sparsekit.packed_linear.default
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


def _unpack(handle: Tensor, shape: list[int], dtype: torch.dtype, device: torch.device) -> Tensor:
    """A dense copy of the weight. A graph may reuse a result's memory, so it is never an alias."""
    return storage_behind(handle).read().clone(memory_format=torch.contiguous_format)


for _name, _kernel in [("linear", _linear), ("packed_linear", _packed_linear), ("unpack", _unpack)]:
    _library.impl(_name, _kernel, "CompositeExplicitAutograd")
torch.library.register_autograd(LINEAR, _backward, setup_context=_save, lib=_library)
torch.library.register_fake(
    PACKED_LINEAR, lambda x, _, __, n_out: x.new_empty(*x.shape[:-1], n_out), lib=_library
)
torch.library.register_fake(
    UNPACK,
    lambda handle, shape, dtype, device: handle.new_empty(shape, dtype=dtype, device=device),
    lib=_library,
)
