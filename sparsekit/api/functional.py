"""Products with a raw or a prepared weight."""

from typing import Any

import torch
from torch import Tensor

from ..host.modes import uncompiled
from ..weights.matrix import Weight
from . import products, raw_weights
from .prepare import PackedWeight, operand_of


def linear(x: Tensor, weight: Weight | PackedWeight, bias: Tensor | None = None) -> Tensor:
    """`F.linear`: x · weightᵀ + bias, for a weight of shape (out, in).

    Nothing is kept for a raw weight. A sparse one runs on its own arrays, and a dense one's
    analysis and packing count against the sparse backends. To use one more than once, `prepare` it.
    """
    if torch.compiler.is_compiling():
        return _uncompiled_linear(x, weight, bias)
    if isinstance(weight, PackedWeight):
        return products.linear(x, operand_of(weight), bias)
    return raw_weights.linear(x, weight, bias)


_uncompiled_linear = uncompiled(linear)


def matmul(a: Weight | PackedWeight, b: Any) -> Any:
    """`a @ b`, for whatever `@` takes. Either may be prepared, and a sparse one stays sparse.

    With a dense operand, it returns a tensor if that is one, and otherwise an ndarray. NumPy and
    scipy operands are promoted to a common dtype. What no kernel takes goes to scipy or torch.
    """
    return products.matmul(operand_of(a), operand_of(b))
