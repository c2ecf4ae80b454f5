"""`F.conv1d` and `F.conv2d` with a planned weight, for a batch of signals or images.

Whatever no kernel can take goes to torch, which also explains operands that do not fit together.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ..backends.contract import Run
from ..backends.fusion import Fusion
from ..backends.registry import DENSE
from ..backends.transposing import in_format
from ..host import torch_private
from ..kernels.cpu.images.geometry import LONGEST_SIDE, Geometry
from ..options import AS_USUAL, Use
from ..weights.filters import is_channels_last
from ..weights.memory import check_memory, is_row_major, memory_format
from . import gradients
from .dispatch import Op
from .operands import Bias
from .planned import PlannedWeight, remember


@dataclass(frozen=True)
class Convolution(Op):
    """Each field has a number for each of the filter's dimensions."""

    stride: tuple[int, ...]
    padding: tuple[int, ...]
    dilation: tuple[int, ...]

    @property
    def settings(self) -> tuple[int, ...]:
        return *self.stride, *self.padding, *self.dilation

    def stock(self, x: Tensor, weight: Tensor, bias: Bias, use: Use = AS_USUAL) -> Tensor:
        """torch's own convolution, which does not come back here."""
        weight = gradients.masked(weight, use)
        convolve = torch.conv1d if len(self.stride) == 1 else torch.conv2d
        settings = self.stride, self.padding, self.dilation
        if type(x) is not Tensor and torch.overrides.has_torch_function_unary(x):
            return convolve(x, weight.clone(), bias, *settings)  # so that only x's class sees it
        with torch_private.without_subclass_functions():
            return convolve(x, weight, bias, *settings)

    def result(self, x: Tensor, shape: Any, is_last: bool) -> tuple[list[int], bool]:
        """The result's shape for a weight of this one, and whether it is channels-last."""
        sides = self.output_sides(x.shape[2:], shape[2:])
        return [x.shape[0], shape[0], *sides], is_last or is_channels_last(x)

    def rows(self, x: Tensor, planned: PlannedWeight) -> int:
        image = self._geometry(x, planned, None)
        return image.positions if image else 0

    def bind(self, x: Tensor, planned: PlannedWeight, bias: Bias) -> Run | None:
        if (image := self._geometry(x, planned, bias)) is None:
            return None
        check_memory("x", x)
        if bias is not None:
            check_memory("the bias", bias)
        run = planned.run_for(image)
        order = memory_format(bool(image.is_channels_last))
        is_ready = x.is_contiguous(memory_format=order) and not x.is_neg()
        if is_ready and (bias is None or is_row_major(bias)):
            return run
        return lambda x, bias: run(
            x.resolve_neg().contiguous(memory_format=order),
            None if bias is None else bias.resolve_neg().contiguous(),
        )

    def fused(self, x: Tensor, planned: PlannedWeight, bias: Bias, fusion: Fusion) -> Tensor:
        """The convolution and what follows it, for inference on plain tensors.

        The bias fits the weight and is contiguous. Any residual has the result's shape and dtype.
        """
        key = self, x.shape, x.stride(), x.dtype, torch.get_num_threads()
        if (route := planned.other_routes.get(key)) is None:
            if (image := self._geometry(x, planned, bias)) is None:
                return fusion.finished(self.by_torch(x, planned, None, None, AS_USUAL), bias)
            order = memory_format(bool(image.is_channels_last))
            remember(planned.other_routes, key, route := (planned.run_for(image), order))
        run: Any
        (run, order), residual = route, fusion.residual
        if residual is not None and not residual.is_contiguous(memory_format=order):
            fusion = fusion._replace(residual=in_format(residual, order))
        return run(x if x.is_contiguous(memory_format=order) else in_format(x, order), bias, fusion)

    def by_torch(
        self, x: Tensor, planned: PlannedWeight, bias: Bias, weight: Any, use: Use
    ) -> Tensor:
        if weight is None:
            assert planned.filter is not None
            weight = planned.filter.as_weight(planned.to_dense())
        return self.stock(x, weight, bias, use)

    def save(self, ctx: Any, x: Tensor, planned: Any, bias: Bias, weight: Any, use: Use) -> None:
        """Save what a stock convolution does: x and the weight, whichever gradient is needed."""
        ctx.save_for_backward(x, getattr(weight, "for_backward", weight))
        ctx.use, ctx.bias_shape = use, None if bias is None else bias.shape

    def backward(self, ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        """It uses torch's dense kernels."""
        x, weight = ctx.saved_tensors
        wanted = [*ctx.needs_input_grad[:2], ctx.bias_shape is not None and ctx.needs_input_grad[2]]
        settings = self.stride, self.padding, self.dilation, False, [0] * len(self.stride), 1
        grad_x, grad_weight, grad_bias = torch.ops.aten.convolution_backward(
            grad, x, weight, ctx.bias_shape, *settings, wanted
        )
        if ctx.use.keep_pattern and wanted[1]:
            grad_weight = grad_weight.masked_fill(weight == 0, 0)
        found = zip((grad_x, grad_weight, grad_bias), wanted, strict=True)
        return tuple(each if is_wanted else None for each, is_wanted in found)

    def for_autocast(
        self, x: Tensor, planned: PlannedWeight, dtype: torch.dtype, is_recorded: bool
    ) -> Op | None:
        """Autocast can put torch's own dense convolution on AMX."""
        return None if planned.selection.backends == (DENSE,) and not is_recorded else self

    def _geometry(self, x: Tensor, planned: PlannedWeight, bias: Bias) -> Geometry | None:
        """The shapes for a kernel, or None if the operands do not fit together or hold nothing."""
        filter = planned.filter
        assert filter is not None
        (n_out, channels, *size), count = filter.weight_shape(planned.shape), len(filter.size)
        given = [x] if bias is None else [x, bias]
        if any(each.dtype is not planned.dtype or each.device != planned.device for each in given):
            return None
        if x.ndim != count + 2 or (bias is not None and bias.shape != (n_out,)):
            return None
        images, found, *sides = x.shape
        padded = [side + 2 * padding for side, padding in zip(sides, self.padding, strict=True)]
        outputs = self.output_sides(sides, size)
        if found != channels or min(n_out, *x.shape, *outputs) < 1 or max(padded) >= LONGEST_SIDE:
            return None
        is_last = filter.is_channels_last or is_channels_last(x)
        ones, zeros = (1,) * (2 - count), (0,) * (2 - count)  # a signal is an image of one row
        pairs = [(*ones, *each) for each in (sides, outputs, size, self.stride, self.dilation)]
        numbers = [number for pair in (*pairs, (*zeros, *self.padding)) for number in pair]
        return Geometry._make([images, channels, *numbers, int(is_last)])

    def output_sides(self, sides: Sequence[int], size: Sequence[int]) -> list[int]:
        facts = zip(sides, size, self.stride, self.padding, self.dilation, strict=True)
        return [
            (side + 2 * padding - dilation * (taps - 1) - 1) // stride + 1
            for side, taps, stride, padding, dilation in facts
        ]


def parse(
    size: Sequence[int], stride: Any, padding: Any, dilation: Any
) -> tuple[Convolution, list[int]] | None:
    """The op for a filter of this size and the arguments of `F.conv2d`; None if they are unusual.

    It comes with what `F.pad` must add first, where "same" needs more at one end.
    """
    count, further = len(size), []
    stride, dilation = _numbers(stride, count, least=1), _numbers(dilation, count, least=1)
    if stride is None or dilation is None:
        return None
    if isinstance(padding, str) and padding == "same" and max(stride) == 1:
        spans = [(taps - 1) * step for taps, step in zip(size, dilation, strict=True)]
        padding = [span // 2 for span in spans]
        if any(span % 2 for span in spans):
            further = [end for span in spans[::-1] for end in (0, span % 2)]
    elif isinstance(padding, str) and padding == "valid":
        padding = 0
    padding = _numbers(padding, count, least=0)
    return None if padding is None else (Convolution(stride, padding, dilation), further)


def _numbers(given: Any, count: int, least: int) -> tuple[int, ...] | None:
    numbers = tuple(given) if isinstance(given, tuple | list) else (given,)
    numbers = numbers * count if len(numbers) == 1 else numbers
    is_usual = all(isinstance(n, int | np.integer) and least <= n < LONGEST_SIDE for n in numbers)
    return tuple(map(int, numbers)) if is_usual and len(numbers) == count else None
