"""Products with a raw or a prepared weight."""

from typing import Any

from torch import Tensor

from ..weights.matrix import Weight
from . import products, raw_weights
from .packed import PackedWeight


def linear(x: Tensor, weight: Weight | PackedWeight, bias: Tensor | None = None) -> Tensor:
    """`F.linear`: x · weightᵀ + bias, for a weight of shape (out, in).

    Nothing is kept for a raw weight. A sparse one runs on its own arrays, and a dense one's
    analysis and packing count against the sparse backends. To use one more than once, `prepare` it.
    """
    if isinstance(weight, PackedWeight):
        return weight._linear(x, bias)
    return raw_weights.linear(x, weight, bias)


def matmul(a: Weight | PackedWeight, b: Any) -> Any:
    """`a @ b`, for whatever `@` takes. Either may be prepared, and a sparse one stays sparse.

    With a dense operand, it returns a tensor if that is one, and otherwise an ndarray. NumPy and
    scipy operands are promoted to a common dtype. What no kernel takes goes to scipy or torch.
    """
    if isinstance(a, PackedWeight):
        return a.__matmul__(b)
    return b.__rmatmul__(a) if isinstance(b, PackedWeight) else products.matmul(a, b)
