"""Let int8 round a convolution's tiny columns, where batch norms show that nothing is lost.

Such a column keeps its layer in floats, since its input might be huge. In a trained network it is
nearly always a dead channel's, and the norms that feed the layer tell each channel's size.
"""

import math
import operator
from collections import Counter
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from ...weights.formats.int8_scales import in_steps, plain_scales
from ...weights.memory import is_plain
from .tracing import Step, trace

LARGEST = 4.0  # a tiny column's input, over those that make the layer's output


class _Spread(NamedTuple):
    """Of each channel, whose values are taken to be Gaussian."""

    mean: Tensor
    deviation: Tensor


def input_sizes(model: nn.Module) -> dict[str, Tensor]:
    """By name, the root mean square of each input channel of a convolution that has one use."""
    places = Counter(module for _, module in model.named_modules(remove_duplicate=False))
    found: list[tuple[nn.Module, _Spread | None]] = []
    pending = [model] if any(isinstance(each, nn.BatchNorm2d) for each in places) else []
    while pending:
        module, spreads = pending.pop(), list[_Spread | None]([None])
        if (steps := trace(module)) is None:
            pending += module.children()
        for step in steps or []:
            spreads.append(_after(step, [spreads[each] for each in step.inputs]))
            if isinstance(step.call, nn.Conv2d):
                found.append((step.call, spreads[step.inputs[0]]))
    calls, names = Counter(layer for layer, _ in found), {m: n for n, m in model.named_modules()}
    return {
        names[layer]: torch.hypot(*own)
        for layer, own in found
        if own is not None and places[layer] == calls[layer] == 1
    }


def _after(step: Step, inputs: list[Any]) -> _Spread | None:
    if isinstance(step.call, nn.BatchNorm2d):
        return _after_norm(step.call)
    if any(each is None for each in inputs):
        return None
    if step.call is operator.add:
        one, other = inputs
        return _Spread(one.mean + other.mean, torch.hypot(one.deviation, other.deviation))
    if step.call is torch.relu:
        return _rectified(*inputs[0])
    return inputs[0] if isinstance(step.call, nn.MaxPool2d) else None


def _after_norm(norm: Any) -> _Spread | None:
    if not all(is_plain(e) and e.is_cpu for e in (norm.running_var, norm.weight, norm.bias)):
        return None
    if (norm.running_var == 1).all():  # it has seen no data
        return None
    return _Spread(norm.bias.detach().float(), norm.weight.detach().float().abs())


def _rectified(mean: Tensor, deviation: Tensor) -> _Spread:
    z = (mean / deviation).nan_to_num()
    share = torch.special.ndtr(z)  # that is positive
    tail = deviation * (-z.square() / 2).exp() / math.sqrt(2 * math.pi)
    first = mean * share + tail
    second = (mean.square() + deviation.square()) * share + mean * tail
    return _Spread(first, (second - first.square()).clamp(min=0).sqrt())


def rounded_early(weight: Tensor, sizes: Tensor) -> Tensor:
    """The weight, with those tiny columns rounded already whose inputs are of a usual size."""
    if not (is_plain(weight) and weight.is_cpu and weight.shape[1] == len(sizes)):
        return weight
    values, sizes = weight.detach().float(), sizes[:, None, None]
    scales = plain_scales(values.abs().amax((1, 2, 3), keepdim=True))
    steps = in_steps(values, scales)
    squares = steps.square().sum(0)
    usual = ((squares * sizes.square()).sum() / squares.sum()).sqrt()
    is_harmless = (squares < steps.count_nonzero(0)) & (sizes <= LARGEST * usual)
    return torch.where(is_harmless, steps.round() * scales, values).to(weight.dtype)
