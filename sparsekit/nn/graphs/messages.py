"""Learn what a layer's `message` computes, by running it on a stand-in for the neighbours' rows.

If it only multiplies them by tensors, the sum of the messages is a sparse product. So the layer's
own code decides, at each call, and nothing is assumed of its class.
"""

from typing import Any

import torch
from torch import Tensor

_PRODUCTS = "mul", "__mul__", "__rmul__"


class Neighbours:
    """Stands for `x_j` times `weights`. Any other use of it raises an error."""

    def __init__(self, weights: Tensor | None = None) -> None:
        self.weights = weights

    def __mul__(self, factor: Any) -> "Neighbours":
        if not isinstance(factor, Tensor):
            return NotImplemented
        return Neighbours(factor if self.weights is None else self.weights * factor)

    __rmul__ = __mul__

    def __eq__(self, other: object) -> bool:
        raise TypeError("the neighbours' rows have not been gathered")

    def __bool__(self) -> bool:
        raise TypeError("the neighbours' rows have not been gathered")

    __hash__ = object.__hash__

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if kwargs or len(args) != 2 or getattr(func, "__name__", "") not in _PRODUCTS:
            return NotImplemented
        own, factor = args if isinstance(args[0], cls) else (args[1], args[0])
        return own.__mul__(factor)


def heads_of(weights: Tensor, x: Tensor, node_dim: int, edges: int) -> int | None:
    """How many weights each edge has, or None if they do not scale whole rows or whole heads."""
    if weights.ndim > x.ndim or not weights.is_floating_point() or weights.device != x.device:
        return None
    shape = [1] * (x.ndim - weights.ndim) + list(weights.shape)
    if shape[node_dim] != edges:
        return None
    if all(size == 1 for size in shape[:node_dim] + shape[node_dim + 1 :]):
        return 1
    has_heads = x.ndim == 3 and node_dim == 0 and shape[1:] == [x.shape[1], 1]
    return x.shape[1] if has_heads else None


def as_matrix(x: Tensor, node_dim: int, heads: int) -> Tensor:
    """x with a row for each node, or for each head of each."""
    if x.ndim == 2 and node_dim == 0:
        return x
    return x.movedim(node_dim, 0).reshape(x.shape[node_dim] * heads, -1)


def like(y: Tensor, x: Tensor, node_dim: int) -> Tensor:
    """The inverse of `as_matrix`, for a result that may have another number of nodes."""
    if x.ndim == 2 and node_dim == 0:
        return y
    others = [size for dimension, size in enumerate(x.shape) if dimension != node_dim]
    return y.view(-1, *others).movedim(0, node_dim).contiguous()


def promoted(x: Tensor, weights: Tensor | None) -> tuple[Tensor, Tensor | None]:
    """Both in the dtype of their product, and the weights as a vector."""
    if weights is None:
        return x, None
    if weights.dtype != x.dtype:
        dtype = torch.promote_types(x.dtype, weights.dtype)
        x, weights = x.to(dtype), weights.to(dtype)
    return x, weights.reshape(-1)
