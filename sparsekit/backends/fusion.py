"""What follows a product, and can be done as its results are stored."""

from collections.abc import Callable
from typing import NamedTuple

from torch import Tensor


class Fusion(NamedTuple):
    """y = product * scale + bias + residual, and then ReLU if it `rectifies`."""

    scale: Tensor  # a contiguous vector in the dtype of the sums, for y's second dimension
    residual: Tensor | None  # with y's shape, dtype and strides
    rectifies: bool

    def finished(self, y: Tensor, bias: Tensor | None) -> Tensor:
        """Do it in place, in torch's own operations, to a product that has no bias yet."""
        shape = -1, *[1] * (y.ndim - 2)
        y.mul_(self.scale.view(shape))
        if bias is not None:
            y.add_(bias.view(shape))
        if self.residual is not None:
            y.add_(self.residual)
        return y.relu_() if self.rectifies else y


def fused(run: Callable[[Tensor, Tensor | None], Tensor]) -> Callable[..., Tensor]:
    """A product that also takes a `Fusion`, from one that has no epilogue for it."""

    def with_fusion(x: Tensor, bias: Tensor | None, fusion: Fusion | None = None) -> Tensor:
        return run(x, bias) if fusion is None else fusion.finished(run(x, None), bias)

    return with_fusion
