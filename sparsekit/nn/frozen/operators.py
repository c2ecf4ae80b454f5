"""The functional operators that stand for a frozen layer in a compiled graph.

They take plain tensors, never wait for the device and keep nothing, so a CUDA graph can hold them.
They have no derivatives. Where one is needed, the layer is traced as a converted one is.
"""

from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from ... import convolutions, dispatch, operands
from ...convolutions import Sliding
from ...host import torch_private
from ...options import AS_USUAL
from ...weights.filters import is_channels_last
from .. import graphs
from ..functions import padded_for
from .flat import Flat, planned_for

_library = torch.library.Library("sparsekit", "FRAGMENT")
_OPERANDS = "Tensor x, Tensor weight, Tensor? bias, str description"
_library.define(f"frozen_linear({_OPERANDS}, SymInt n_out) -> Tensor")
_library.define(
    f"frozen_convolution({_OPERANDS}, {graphs.SLIDING}, SymInt[] shape, bool is_channels_last) "
    "-> Tensor"
)

LINEAR = torch.ops.sparsekit.frozen_linear.default
CONVOLUTION = torch.ops.sparsekit.frozen_convolution.default


def takes(x: Tensor, bias: Tensor | None) -> bool:
    """Whether a frozen layer that is being traced may use these operators."""
    if torch.is_grad_enabled() and (x.requires_grad or (bias is not None and bias.requires_grad)):
        return False
    if torch_private.are_transforms_active() or torch_private.is_forward_ad_active():
        return False
    return not (x.is_nested or torch_private.is_exporting())


def linear(x: Tensor, weight: Flat, bias: Tensor | None) -> Tensor:
    x, bias, finish = _for_autocast(x, weight, bias)
    return finish(LINEAR(x, weight.data, bias, weight.description, weight.shape[0]))


def convolution(layer: Any, x: Tensor, weight: Flat) -> Tensor:
    """What the layer's stock `_conv_forward` does."""
    if x.ndim < len(weight.shape):
        return convolution(layer, x[None], weight)[0]
    x, padding = padded_for(layer, x)
    found = Sliding.of(weight.shape[2:], layer.stride, padding, layer.dilation)
    if found is None:
        return layer._conv_forward(x, layer.weight, layer.bias)  # for torch's own message
    sliding, further = found
    x, bias, finish = _for_autocast(F.pad(x, further) if further else x, weight, layer.bias)
    sides = convolutions.output_sides(x.shape[2:], weight.shape[2:], sliding)
    shape = [x.shape[0], weight.shape[0], *sides]
    is_last = is_channels_last(x) or weight.is_channels_last
    return finish(CONVOLUTION(x, weight.data, bias, weight.description, *sliding, shape, is_last))


def _for_autocast(
    x: Tensor, weight: Flat, bias: Tensor | None
) -> tuple[Tensor, Tensor | None, Callable[[Tensor], Tensor]]:
    """The operands in the weight's dtype, and what gives the result autocast's."""
    dtype = operands.autocast_dtype(weight)
    if dtype is None:
        return x, bias, lambda y: y
    return *operands.autocast_operands(x, bias, weight), lambda y: y.to(dtype)


def _linear(x: Tensor, data: Tensor, bias: Tensor | None, description: str, n_out: int) -> Tensor:
    planned = planned_for(data, description)
    if not torch_private.is_any_autocast_enabled():
        return dispatch.multiply(x, planned, bias)
    with torch_private.without_autocast():
        return dispatch.multiply(x, planned, bias)


def _convolution(
    x: Tensor, data: Tensor, bias: Tensor | None, description: str, *settings: Any
) -> Tensor:
    planned, sliding = planned_for(data, description), graphs.sliding_of(settings)
    with torch_private.without_autocast():
        y = convolutions.convolve(x, planned, bias, sliding)
        if y is None:
            filter = planned.estimator.problem.filter
            assert filter is not None
            y = convolutions.stock(x, filter.as_weight(planned.to_dense()), bias, sliding, AS_USUAL)
    return y.contiguous(memory_format=graphs.memory_format(is_last=settings[-1]))


_library.impl(LINEAR, _linear, "CompositeExplicitAutograd")
_library.impl(CONVOLUTION, _convolution, "CompositeExplicitAutograd")
torch.library.register_fake(LINEAR, graphs.fake_linear, lib=_library)
torch.library.register_fake(CONVOLUTION, graphs.fake_convolution, lib=_library)
