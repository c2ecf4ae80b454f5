"""A layer's inputs as rows, and the sums over them that pruning needs."""

from collections.abc import Iterator, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from ..nn.example import padding
from ..nn.layers import kinds
from ..ops import convolution
from .trace import Scopes

PART = 1 << 21  # numbers at a time
DEAD = 1e-15  # a norm whose square float32 can still hold in full
SMALLEST = 1e-4  # of the mean size: an input counts as no smaller than this
# How much of the error in its inputs a layer is asked to make up for. With more, it fits the data
# at the expense of other text. Embedding models are best near 0.5, and SmolLM2 near 0.3.
CORRECTION = 0.35


class Moments:
    """Sums over the rows x that a layer gets now, and rows r that are nearer the dense model's."""

    def __init__(self, weight: Tensor, has_products: bool) -> None:
        n_out, n_in = weight.shape
        self.rows, self._weight, self._has_products = 0, weight, has_products
        self.squares = weight.new_zeros(n_in)
        self._multiplies_first = 2 * n_out < n_in  # which is then less work
        side = n_in if has_products else 0
        self.gram = weight.new_zeros(side, side)  # xᵀx
        self._crossed = weight.new_zeros(n_out if self._multiplies_first else side, side)

    def add(self, x: Tensor, reference: Tensor) -> None:
        x, reference = x.to(self.squares), reference.to(self.squares)
        reference = x.lerp(reference, CORRECTION)
        self.rows += len(x)
        self.squares += x.square().sum(0)
        if self._has_products:
            self.gram.addmm_(x.T, x)
            left = self._weight @ reference.T if self._multiplies_first else reference.T
            self._crossed.addmm_(left, x)

    def goal(self) -> Tensor:
        """W·rᵀx: how the outputs that are aimed at go with each input."""
        return self._crossed if self._multiplies_first else self._weight @ self._crossed

    @property
    def is_finite(self) -> bool:
        return bool(self.squares.sum().isfinite() & self._crossed.sum().isfinite())

    @property
    def dead(self) -> int:
        """How many inputs were always zero, or as good as that."""
        return int((self.squares < DEAD**2).count_nonzero())

    def sizes(self) -> Tensor:
        """Each input's norm. A dead one's is small but not zero, so its weights go first."""
        norms = self.squares.sqrt()
        return norms.clamp(min=max(SMALLEST * float(norms.mean()), DEAD))


def rows_of(layer: Any, x: Tensor, scopes: Scopes) -> Iterator[Tensor]:
    """Yield, in parts, the rows that a layer multiplies by its matrix. Padding is left out."""
    if kinds.kind_of(layer).is_convolution:
        is_sequence = x.ndim == 3 == kinds.kind_of(layer).dimensions
        yield from _patches(layer, x, _real(x[:, 0].shape, scopes, x) if is_sequence else None)
    else:
        real = _real(x.shape[:-1], scopes, x)
        rows = x.reshape(-1, x.shape[-1]) if real is None or real.all() else x[real]
        yield from rows.split(max(PART // rows.shape[1], 1))


def _real(shape: Sequence[int], scopes: Scopes, x: Tensor) -> Tensor | None:
    """What is not padding, by the innermost masks that fit."""
    fitting = (padding.real_rows(shape, masks) for masks in scopes)
    return next((each.to(x.device) for each in fitting if each is not None), None)


def _patches(layer: Any, x: Tensor, real: Tensor | None) -> Iterator[Tensor]:
    """`real` marks the tokens of sequences. A patch counts if the one at its middle does."""
    size = layer.weight.shape[2:]
    found = convolution.parse(size, layer.stride, layer.padding, layer.dilation)
    assert found is not None
    op, further = found
    stride, margins, dilation = op.stride, op.padding, op.dilation
    ends = [each for side in margins[::-1] for each in (side, side)]
    ends = [end + more for end, more in zip(ends, further or [0] * len(ends), strict=True)]
    mode = "constant" if layer.padding_mode == "zeros" else layer.padding_mode
    for i, image in enumerate(x if x.ndim > len(size) + 1 else x[None]):
        windows = F.pad(image, ends, mode)
        for side, (taps, step, spacing) in enumerate(zip(size, stride, dilation, strict=True), 1):
            windows = windows.unfold(side, (taps - 1) * spacing + 1, step)[..., ::spacing]
        windows = windows.movedim(0, -1)  # positions, then taps, then channels
        if real is not None:
            starts = torch.arange(len(windows), device=x.device) * stride[0] - ends[0]
            middles = starts + (size[0] - 1) * dilation[0] // 2
            windows = windows[real[i, middles.clamp(0, x.shape[2] - 1)]]
        for band in windows.split(max(PART // windows.shape[1:].numel(), 1)):
            yield band.reshape(-1, layer.weight.shape[1:].numel())
