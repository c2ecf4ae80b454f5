"""The functions of torch's that take a short way when they are given a packed weight.

Each returns None where it has none. The function then runs as usual, and its operators unpack the
weight, which costs a hundred microseconds or more even if it is dense already.
"""

from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from ...host import nested, torch_private
from ...host.modes import is_recorded, is_watched
from ...ops import convolution as convolutions
from ...ops import dispatch
from ...ops.convolution import Convolution
from ...ops.linear import LINEAR
from ..compile import handles, operators

CONVOLUTIONS = {torch.conv1d: 3, torch.conv2d: 4}  # with the dimensions of their weights

_VIEWS = {torch.t, torch.transpose, Tensor.t, Tensor.transpose, Tensor.view, Tensor.permute}
_VIEWS |= {Tensor.squeeze, Tensor.unsqueeze, Tensor.T.__get__, Tensor.mT.__get__}  # type: ignore[attr-defined]
_PRODUCTS = {F.multi_head_attention_forward, torch.einsum, torch.cat, torch.stack}
_PRODUCTS |= {Tensor.__matmul__, Tensor.__rmatmul__}
for _name in ("matmul", "mm", "mv", "addmm", "addmv"):
    _PRODUCTS |= {getattr(torch, _name), getattr(Tensor, _name)}
READERS = frozenset(_VIEWS | _PRODUCTS)
_OF_LAYERS = frozenset(_PRODUCTS | {F.linear, F.embedding})

_redispatch = getattr(torch.overrides, "redispatch_function", None)  # new in torch 2.12


def linear(kind: type, input: Any, weight: Any, bias: Any = None) -> Tensor | None:
    if not isinstance(weight, kind) or weight.use.transposed or weight.use.stride:  # type: ignore[attr-defined]
        return None
    packed: Any = weight
    if not torch.compiler.is_compiling():
        return packed.product(LINEAR, input, bias) if dispatch.takes(input, packed, bias) else None
    if input.is_nested or torch_private.is_exporting():
        return None
    return operators.product(LINEAR, input, packed, bias, packed.use)


def convolution(
    kind: type,
    dimensions: int,
    input: Any,
    weight: Any,
    bias: Any = None,
    stride: Any = 1,
    padding: Any = 0,
    dilation: Any = 1,
    groups: Any = 1,
) -> Tensor | None:
    packed: Any = weight
    if not isinstance(weight, kind) or groups != 1 or len(packed.use.stride) + 2 != dimensions:
        return None

    def convolve(op: Convolution, x: Tensor) -> Tensor:
        if torch.compiler.is_compiling():
            return operators.product(op, x, packed, bias, packed.use)
        if torch_private.is_jit_tracing():
            raise dispatch.untraceable()
        if dispatch.takes(x, packed, bias):
            return packed.product(op, x, bias)
        return op.stock(x, packed, bias, packed.use)

    return on_a_batch(convolve, input, packed.shape, stride, padding, dilation)


def on_a_batch(
    convolve: Callable[[Convolution, Tensor], Tensor], x: Any, shape: Any, *arguments: Any
) -> Tensor | None:
    """Call `convolve` for `F.conv2d`'s stride, padding and dilation, and a weight of this shape."""
    found = convolutions.parse(shape[2:], *arguments)
    if found is None or not isinstance(x, Tensor) or x.is_nested:
        return None
    op, further = found
    x = F.pad(x, further) if further else x
    return convolve(op, x[None])[0] if x.ndim == len(shape) - 1 else convolve(op, x)


def padded_for(layer: Any, x: Tensor) -> tuple[Tensor, Any]:
    """The x and the padding that a stock layer would pass to its convolution."""
    if layer.padding_mode == "zeros":
        return x, layer.padding
    return F.pad(x, torch_private.padding_of(layer), layer.padding_mode), 0


def reading(kind: type, func: Callable[..., Any], types: Any, args: Any, kwargs: Any) -> Any:
    """Run one of `READERS`, so that a layer whose weight is only ever read is no slower for it."""
    if func is F.multi_head_attention_forward and _redispatch is not None:
        return _redispatch(func, types, args, kwargs)  # whose calls of `F.linear` come back here
    if "out" in kwargs or is_watched() or torch_private.is_forward_ad_active():
        return None
    if torch.is_grad_enabled():
        given = [each for each in nested.leaves((args, kwargs)) if type(each) is kind]
        if is_recorded(*given):
            return None

    def plain(argument: Any) -> Any:
        if type(argument) in (list, tuple):
            return type(argument)(map(plain, argument))
        return _alias(argument, func in _VIEWS) if type(argument) is kind else argument

    return func(*map(plain, args), **{name: plain(each) for name, each in kwargs.items()})


def by_another_class(
    kind: type, func: Callable[..., Any], types: Any, args: Any, kwargs: Any
) -> Any:
    """Let another operand's subclass run a layer's function, as beside an ordinary parameter.

    torch's default hook, which keeps the class, declines while an unrelated one is among `types`.
    It fails on a function that returns the packed weight, so others are not offered.
    """
    if func not in _OF_LAYERS or "out" in kwargs:
        return NotImplemented
    others = tuple(each for each in types if each not in (kind, Tensor))
    for other in (each for each in others if issubclass(each, Tensor)):
        if (result := other.__torch_function__(func, others, args, kwargs)) is not NotImplemented:
            return result
    return NotImplemented


def _alias(weight: Any, is_view: bool) -> Tensor:
    """A plain tensor of the weight's values, which shares its version counter.

    A weight that products read twice, with no call between, is lent so as not to be unpacked again.
    """
    storage, planned = weight.backing, weight.backing.planned
    if storage.options.frozen:
        return storage.lend() if is_view else storage.read()
    is_lent = is_view or (planned is not None and planned.was_read)
    if planned is not None:
        planned.was_read = True
    return handles.over(weight.handle, storage.lend() if is_lent else storage.read())
