"""Weights that torch.distributed has divided between ranks.

Under tensor parallelism a weight is a DTensor. It stays that very Parameter, and only this rank's
shard inside it is packed. So every operation on it reaches the shard as it would any packed weight.
"""

import sys
import types
import weakref
from typing import Any

import torch
from torch import Tensor, nn

from ...errors import warn
from ...host import torch_private
from ...ops.linear import LINEAR

FSDP = "FSDP gathers its weight anew for each call, so it must run dense"

_warned: "weakref.WeakSet[nn.Module]" = weakref.WeakSet()


def _library() -> Any:
    """torch's distributed tensors, or None if nothing has imported them, which takes a second."""
    return sys.modules.get("torch.distributed.tensor")


def is_sharded(tensor: object) -> bool:
    return isinstance(tensor, getattr(_library(), "DTensor", ()))


def local(tensor: Any) -> Any:
    """This rank's shard, with no view made of it. Any other tensor is returned as it is."""
    return getattr(tensor, torch_private.SHARD) if is_sharded(tensor) else tensor


def set_local(tensor: Any, shard: Tensor) -> None:
    setattr(tensor, torch_private.SHARD, shard)


def like(tensor: Any, shard: Tensor, placements: tuple[Any, ...] = ()) -> Tensor:
    """A DTensor of `tensor`'s shape over this shard, by default divided in the same way."""
    facts = {"shape": tensor.shape, "stride": tensor.stride()}
    placements = placements or tensor.placements
    return _library().DTensor.from_local(shard, tensor.device_mesh, placements, **facts)


def is_under_fsdp(layer: nn.Module, weight: Tensor) -> bool:
    marks = torch_private.FSDP_MARKS
    return not (vars(layer).keys().isdisjoint(marks) and vars(weight).keys().isdisjoint(marks))


def refusal(weight: Any) -> str | None:
    """Why a DTensor's shard cannot be packed, or None if it can."""
    plain = _library().Shard, _library().Replicate
    if weight.ndim == 2 and all(type(each) in plain for each in weight.placements):
        return None
    return "its weight is sharded otherwise than by a matrix's rows or columns"


def warn_if_dense(layer: nn.Module, weight: Tensor) -> None:
    """Say, once for each layer, if being sharded has left it with a weight that is not packed."""
    if is_under_fsdp(layer, weight):
        cause = f"{FSDP}. To shard a model and keep it sparse, use tensor parallelism, and then"
    elif is_sharded(weight):
        cause = "its weight was sharded or replaced after it was packed. To pack each rank's shard,"
    else:
        return
    if layer not in _warned:
        _warned.add(layer)
        message = f"a converted layer runs dense: {cause} call sparsekit.convert(model)."
        warn(message)


def wrapped_forward(layer: nn.Module) -> types.CellType | None:
    """Where transformers' tensor parallelism keeps the layer's `forward`, if it has wrapped it."""
    wrapper: Any = vars(layer).get("forward")
    if not getattr(wrapper, "__module__", "").startswith("transformers.distributed"):
        return None
    for cell in getattr(wrapper, "__closure__", None) or ():
        held = cell.cell_contents
        if isinstance(held, types.MethodType) and held.__self__ is layer:
            return cell if held.__name__ == "forward" else None
    return None


def follow_class(layer: nn.Module) -> None:
    """Make such a wrapper call the `forward` of the class that the layer has now."""
    if cell := wrapped_forward(layer):
        cell.cell_contents = types.MethodType(type(layer).forward, layer)


def linear(x: Any, weight: Any, bias: Any) -> Tensor:
    """`F.linear` of DTensors, where the weight's shard is packed. DTensor does the collectives."""
    ways = [_way(x.ndim, *each) for each in zip(x.placements, weight.placements, strict=True)]
    for_x, for_grad, for_y, for_weight = zip(*filter(None, ways), strict=True)
    if x.placements != for_x:
        x = x.redistribute(placements=for_x)
    is_trained = weight.requires_grad and torch.is_grad_enabled()
    shard = _Shard.apply(weight, for_weight) if is_trained else local(weight)
    # Partial sums must not each have the bias.
    is_whole = not any(each.is_partial() for each in for_y)
    takes_bias = bias is not None and is_whole and bias.placements == weight.placements
    own_bias = bias.to_local(grad_placements=for_weight) if takes_bias else None
    y = shard.product(LINEAR, x.to_local(grad_placements=for_grad), own_bias)
    shape = torch.Size((*x.shape[:-1], weight.shape[0]))
    strides = torch.empty(shape, device="meta").stride()
    y = _library().DTensor.from_local(y, weight.device_mesh, for_y, shape=shape, stride=strides)
    return y if bias is None or takes_bias else y + bias


def _way(dimensions: int, of_x: Any, of_weight: Any) -> tuple[Any, Any, Any, Any] | None:
    """How x, its gradient, y and the weight's gradient are divided along one side of the mesh.

    It is None where x would have to move between ranks. torch then chooses what moves, and so how
    y is divided.
    """
    library = _library()
    by_last, whole, partial = library.Shard(dimensions - 1), library.Replicate(), library.Partial()
    if of_weight.is_replicate():
        if type(of_x) is library.Shard and of_x != by_last:  # each rank has its own rows
            return of_x, of_x, of_x, partial
        return (whole,) * 4 if of_x == whole else None
    if of_weight.dim % 2 == 0:
        return (whole, partial, by_last, of_weight) if of_x == whole else None
    return (by_last, by_last, partial, of_weight) if of_x in (whole, by_last) else None


def takes(x: Any, weight: Any, bias: Any) -> bool:
    """Whether `linear` can do it. If the operands do not fit together, torch says why."""
    others = [x] if bias is None else [x, bias]
    is_alike = all(is_sharded(each) and each.device_mesh == weight.device_mesh for each in others)
    if not is_alike or x.shape[-1:] != weight.shape[1:]:
        return False
    return all(_way(x.ndim, *each) for each in zip(x.placements, weight.placements, strict=True))


class _Shard(torch.autograd.Function):
    """`to_local`, without the view that would borrow a packed shard."""

    @staticmethod
    def forward(ctx: Any, weight: Tensor, for_grad: tuple[Any, ...]) -> Tensor:
        ctx.for_grad = for_grad
        ctx.save_for_backward(weight)  # so that a write before the backward pass is caught
        return local(weight).detach()

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:
        return like(ctx.saved_tensors[0], grad, ctx.for_grad), None
