"""The accuracy that every backend keeps (see docs/numerics.md)."""

from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from .formats import INT8_LEVELS


def summed(dtype: torch.dtype) -> torch.dtype:
    """The dtype that sums of this one's products are kept in."""
    return torch.float64 if dtype is torch.float64 else torch.float32


def relative_bound(dtype: torch.dtype, n_in: int) -> float:
    """`c·eps`: the most that an output may be off, as a share of `|x|·|W|ᵀ + |b|`.

    A sum of n terms, in any order, is within n half-units of the last place. A 16-bit result is
    then rounded at most twice: before and after the bias is added.
    """
    rounding = 0.0 if dtype is summed(dtype) else 1.5 * torch.finfo(dtype).eps
    return (n_in / 2 + 2) * torch.finfo(summed(dtype)).eps + rounding


def underflow_bound(dtype: torch.dtype, n_in: int) -> float:
    limits, sums = torch.finfo(dtype), torch.finfo(summed(dtype))
    return (n_in + 2) * sums.smallest_normal + limits.smallest_normal * limits.eps


def int8_bound(x: Tensor, weight: Tensor) -> Tensor:
    """How much further an output may be off because x is rounded, in float64.

    Each input moves by at most half a step, and a step is at most `2·max|x| / INT8_LEVELS`. The
    kernels use the codes and scales, of which a 16-bit weight's values are a further rounding.
    """
    limits, tiny = torch.finfo(x.dtype), torch.finfo(torch.float32).smallest_normal
    sizes, weights = x.detach().double().abs(), weight.detach().double().abs()
    largest = F.pad(sizes, (0, 1)).amax(-1, keepdim=True)
    half_step = 1.01 * largest / INT8_LEVELS + INT8_LEVELS * tiny
    slack = weights * (limits.eps / 2) + (weights > 0) * (limits.smallest_normal * limits.eps / 2)
    # The product of the two scales may underflow, and is then multiplied by a sum of codes.
    underflow = 255 * 127 * tiny * weight.shape[1]
    return half_step * (weights + slack).sum(1) + F.linear(sizes, slack) + underflow


class Reference:
    """A product in float64, and how far each output may be from it.

    If the weight `is_quantized`, it is given as its dequantised values.
    """

    def __init__(
        self, x: Tensor, weight: Tensor, bias: Tensor | None, is_quantized: bool = False
    ) -> None:
        self._dtype, n_in = x.dtype, weight.shape[1]
        operands = [each.detach().double() for each in (x, weight, bias) if each is not None]
        self._exact = F.linear(*operands)
        # A float64 reference has the same error of its own.
        relative = relative_bound(x.dtype, n_in) + relative_bound(torch.float64, n_in)
        size = F.linear(*(each.abs() for each in operands))
        self._allowed = size * relative + underflow_bound(x.dtype, n_in)
        if is_quantized:
            self._allowed += int8_bound(x, weight) * (1 + relative)

    def accepts(self, y: Tensor) -> bool:
        if y.shape != self._exact.shape or y.dtype != self._dtype:
            return False
        return bool(((y.double() - self._exact).abs() <= self._allowed).all())


class SparseReference(Reference):
    """`a @ b` for a float64 CSR matrix of scipy's, whose longest row counts as its width."""

    def __init__(self, a: Any, b: Tensor) -> None:
        self._dtype, wide = b.dtype, b.detach().double().numpy()
        terms = int(np.diff(a.indptr).max(initial=0))
        self._exact = torch.from_numpy(a @ wide)
        relative = relative_bound(b.dtype, terms) + relative_bound(torch.float64, terms)
        size = torch.from_numpy(abs(a) @ abs(wide))
        self._allowed = size * relative + underflow_bound(b.dtype, terms)
