"""The accuracy that every backend keeps (see docs/numerics.md)."""

import torch
import torch.nn.functional as F
from torch import Tensor


def relative_bound(dtype: torch.dtype, n_in: int) -> float:
    """`c·eps`: the most that an output may be off, as a share of `|x|·|W|ᵀ + |b|`.

    A sum of n terms, in any order, is within n half-units of the last place. A 16-bit result is
    then rounded at most twice: before and after the bias is added.
    """
    summed = torch.float64 if dtype is torch.float64 else torch.float32
    rounding = 0.0 if dtype is summed else 1.5 * torch.finfo(dtype).eps
    return (n_in / 2 + 2) * torch.finfo(summed).eps + rounding


def underflow_bound(dtype: torch.dtype, n_in: int) -> float:
    limits = torch.finfo(dtype)
    summed = torch.finfo(torch.float64 if dtype is torch.float64 else torch.float32)
    return (n_in + 2) * summed.smallest_normal + limits.smallest_normal * limits.eps


class Reference:
    """A product in float64, and how far each output may be from it."""

    def __init__(self, x: Tensor, weight: Tensor, bias: Tensor | None) -> None:
        self._dtype, n_in = x.dtype, weight.shape[1]
        operands = [each.detach().double() for each in (x, weight, bias) if each is not None]
        self._exact = F.linear(*operands)
        # A float64 reference has the same error of its own.
        relative = relative_bound(x.dtype, n_in) + relative_bound(torch.float64, n_in)
        size = F.linear(*(each.abs() for each in operands))
        self._allowed = size * relative + underflow_bound(x.dtype, n_in)

    def accepts(self, y: Tensor) -> bool:
        if y.shape != self._exact.shape or y.dtype != self._dtype:
            return False
        return bool(((y.double() - self._exact).abs() <= self._allowed).all())
