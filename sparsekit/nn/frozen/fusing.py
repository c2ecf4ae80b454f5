"""Fuse batch norm, a residual and ReLU into the frozen convolution that they follow in a trace.

No weight changes, and a write to a norm's tensors is seen by the next call.
"""

import operator
from collections import Counter
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from ...backends.fusion import Fusion
from ...ops import convolution
from ...weights.memory import is_plain, is_row_major
from ...weights.numerics import summed
from ..compile import operators
from .flat import Flat
from .tracing import Step


def is_frozen_convolution(module: Any) -> bool:
    return isinstance(module, nn.Conv2d) and getattr(module, "_flat_data", None) is not None


def fused(traced: list[Step]) -> dict[int, Step]:
    """The steps by number. One that takes over others stands in the place of the last of them."""
    uses = Counter(each for step in traced for each in step.inputs)
    steps: dict[int, Step] = {}
    for number, step in enumerate(traced, 1):
        steps[number] = _started(step) or step
        for source in (each for each in step.inputs if each and uses[each] == 1):
            if whole := _extended(steps[source], step, source):
                steps[number] = whole
                del steps[source]
                break
    return steps


class _Fused:
    """A convolution, with whichever of a norm, a residual and ReLU follow it, in that order.

    It holds only while none of their tensors is replaced or moved.
    """

    def __init__(self, layer: Any, op: convolution.Convolution) -> None:
        self.layer, self.op, self.rectifies = layer, op, False
        self.weight = Flat(layer._flat_data, *layer._flat_facts)
        self.norm: Any = None
        self._memories = _memories(layer.bias)
        self._folded: tuple[list[bytes], Tensor, Tensor] | None = None

    def take_norm(self, norm: nn.BatchNorm2d) -> None:
        self.norm = norm
        self._memories += _memories(norm.running_mean, norm.running_var, norm.weight, norm.bias)

    def __call__(self, x: Tensor, residual: Any = None) -> Tensor:
        scale, bias = self._fold() if torch.compiler.is_compiling() else self._remembered_fold()
        fits = residual is None or self._fits(x, residual)
        fusion = Fusion(scale, residual if fits else None, self.rectifies and fits)
        y = operators.fused_product(self.op, x, self.weight, bias, fusion)
        if fits:
            return y
        return torch.relu(y + residual) if self.rectifies else y + residual

    def _fits(self, x: Tensor, residual: Tensor) -> bool:
        sides = self.op.output_sides(x.shape[2:], self.weight.shape[2:])
        shape = x.shape[0], self.weight.shape[0], *sides
        return residual.dtype == x.dtype and residual.shape == shape

    def _remembered_fold(self) -> tuple[Tensor, Tensor]:
        """Comparing the bytes is far quicker than folding, and misses no kind of write."""
        state, folded = list(map(np.ndarray.tobytes, self._memories)), self._folded
        if folded is None or folded[0] != state:
            folded = self._folded = state, *self._fold()
        return folded[1:]

    def _fold(self) -> tuple[Tensor, Tensor]:
        """The scale and the bias of the epilogue."""
        norm, bias, dtype = self.norm, self.layer.bias, self.weight.dtype
        scale = torch.ones(self.weight.shape[0], dtype=summed(dtype), device="cpu")
        shift = torch.zeros_like(scale) if bias is None else bias.to(scale.dtype)
        if norm is not None:
            scale = (norm.running_var.to(scale.dtype) + norm.eps).rsqrt()
            scale = scale if norm.weight is None else scale * norm.weight.to(scale.dtype)
            shift = (shift - norm.running_mean) * scale
            shift = shift if norm.bias is None else shift + norm.bias
        return scale, shift.to(dtype)


def _memories(*tensors: Tensor | None) -> list[np.ndarray]:
    return [each.detach().view(torch.uint8).numpy() for each in tensors if each is not None]


def _are_vectors(layer: Any, *tensors: Any) -> bool:
    """Whether each is None, or is a plain vector with a number for each of the layer's outputs."""
    return all(
        is_plain(each)
        and each.is_cpu
        and is_row_major(each)
        and each.shape == layer.weight.shape[:1]
        for each in tensors
        if each is not None
    )


def _started(step: Step) -> Step | None:
    layer = step.call
    if not is_frozen_convolution(layer) or layer.padding_mode != "zeros":
        return None
    found = convolution.parse(layer.weight.shape[2:], layer.stride, layer.padding, layer.dilation)
    if found is None or found[1] or not _are_vectors(layer, layer.bias):
        return None
    return step._replace(call=_Fused(layer, found[0]))


def _extended(first: Step, second: Step, between: int) -> Step | None:
    """One step for two, if the second can be part of the first's epilogue."""
    own, call = first.call, second.call
    if not isinstance(own, _Fused):
        return None
    if call is torch.relu:
        own.rectifies = True
        return first
    if own.rectifies or len(first.inputs) > 1:
        return None
    if call is operator.add:
        return Step(own, (*first.inputs, *(each for each in second.inputs if each != between)))
    if not isinstance(call, nn.BatchNorm2d) or call.running_var is None or own.norm is not None:
        return None
    if not _are_vectors(own.layer, call.running_mean, call.running_var, call.weight, call.bias):
        return None
    own.take_norm(call)
    return first
