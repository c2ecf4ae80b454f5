"""Fold batch norm, a residual and ReLU into the frozen convolution that they follow.

No weight changes, and the norm's tensors are read at each call. So the model's state, and writes
to it, are as they were. int8 convolutions run channels-last within a block.
"""

import contextlib
import operator
import threading
from collections import Counter
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from ...backends.fusion import Fusion
from ...host import torch_private
from ...host.modes import is_watched
from ...ops import convolution
from ...weights.filters import is_channels_last
from ...weights.memory import check_memory, is_plain
from ...weights.numerics import summed
from ..compile import operators
from .flat import Flat
from .tracing import Step, trace
from .watch import Watch


class _Caller(threading.local):
    has_watch = False  # on the whole model, so a graph that is compiled now cannot go stale


_caller = _Caller()


@contextlib.contextmanager
def under_a_watch() -> Iterator[None]:
    before, _caller.has_watch = _caller.has_watch, True
    try:
        yield
    finally:
        _caller.has_watch = before


def install(module: nn.Module) -> None:
    """Give a folded `forward` to each of the largest blocks that can have one."""
    if "forward" in vars(module) or not any(map(_is_frozen_convolution, module.modules())):
        return
    if module._modules and _program(module) is not None:
        vars(module)["forward"] = Folded(module)
    else:
        for child in module.children():
            install(child)


def remove(model: nn.Module) -> None:
    for own in map(vars, model.modules()):
        if isinstance(own.get("forward"), Folded):
            del own["forward"]


def refresh(model: nn.Module) -> None:
    for own in map(vars, model.modules()):
        if isinstance(own.get("forward"), Folded):
            own["forward"].refresh()


class _Fused:
    """A convolution, with whichever of a norm, a residual and ReLU follow it, in that order."""

    def __init__(self, layer: Any, op: convolution.Convolution) -> None:
        self.layer, self.op, self.rectifies = layer, op, False
        self.norm: Any = None

    def __call__(self, x: Tensor, residual: Tensor | None = None) -> Tensor:
        weight = Flat(self.layer._flat_data, *self.layer._flat_facts)
        scale, bias = self._scale_and_bias(weight)
        fits = residual is None or (
            residual.dtype == x.dtype
            and list(residual.shape) == self.op.result(x, weight.shape, False)[0]
        )
        fusion = Fusion(scale, residual if fits else None, self.rectifies and fits)
        y = operators.fused_product(self.op, x, weight, bias, fusion)
        if fits:
            return y
        return torch.relu(y + residual) if self.rectifies else y + residual  # type: ignore[operator]

    def _scale_and_bias(self, weight: Flat) -> tuple[Tensor, Tensor]:
        norm, bias, wide = self.norm, self.layer.bias, summed(weight.dtype)
        if norm is None:
            scale = torch.ones(weight.shape[0], dtype=wide, device=weight.device)
            return scale, torch.zeros_like(scale, dtype=weight.dtype) if bias is None else bias
        scale, mean = (norm.running_var.to(wide) + norm.eps).rsqrt_(), norm.running_mean
        mean = mean if bias is None else mean.to(wide) - bias
        if not norm.affine:
            return scale, (-mean * scale).to(weight.dtype)
        scale *= norm.weight
        return scale, torch.addcmul(norm.bias, mean, scale, value=-1).to(weight.dtype)


class _Program(NamedTuple):
    # Each step's number, its call, its inputs, and the values that are not needed after it.
    steps: list[tuple[int, Any, tuple[int, ...], list[int]]]
    prefers_last: bool  # channels-last is faster, and the stock block would not choose it

    def run(self, x: Tensor) -> Tensor:
        is_reordered = self.prefers_last and not is_channels_last(x)
        values = {0: x.contiguous(memory_format=torch.channels_last) if is_reordered else x}
        for number, call, inputs, finished in self.steps:
            values[number] = y = call(*[values[each] for each in inputs])
            for each in finished:
                del values[each]
        return y.contiguous() if is_reordered else y


class Folded:
    """A block's `forward`. It is traced again after any change, and runs as stock if it must.

    Pickles name this class.
    """

    def __init__(self, module: nn.Module) -> None:
        self.module = module
        self._current: tuple[Watch, _Program | None] | None = None

    def __reduce__(self) -> tuple[Any, ...]:
        return Folded, (self.module,)

    def refresh(self) -> tuple[Watch, _Program | None]:
        current = self._current
        if current is None or not current[0].holds():
            is_training = any(each.training for each in self.module.modules())
            program = None if is_training else _program(self.module)
            current = self._current = Watch(self.module), program
        return current

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        program = self._program_for(args[0]) if len(args) == 1 and not kwargs else None
        if program is None:
            return type(self.module).forward(self.module, *args, **kwargs)
        return program.run(args[0])

    def _program_for(self, x: Any) -> _Program | None:
        if type(x) is not Tensor or x.ndim != 4 or not x.is_cpu:
            return None
        if torch.is_autocast_enabled("cpu") or not operators.may_be_frozen(x, None):
            return None
        if torch.compiler.is_compiling():
            return self._current[1] if _caller.has_watch and self._current else None
        if is_watched() or torch_private.is_profiling() or not is_plain(x) or x.is_neg():
            return None
        check_memory("x", x)
        watch, program = self.refresh()
        trains = torch.is_grad_enabled() and any(each.requires_grad for each in watch.tensors)
        return None if trains else program


def _is_frozen_convolution(module: Any) -> bool:
    return isinstance(module, nn.Conv2d) and getattr(module, "_flat_data", None) is not None


def _program(module: nn.Module) -> _Program | None:
    """The block's steps, fused; or None if it has none that gain."""
    traced = trace(module) or []
    layers: list[Any] = [step.call for step in traced if _is_frozen_convolution(step.call)]
    if not layers:
        return None
    steps, later, program = _fused(traced), {0}, []
    for number, step in reversed(steps.items()):
        program.append((number, *step, [each for each in set(step.inputs) if each not in later]))
        later.update(step.inputs)
    stays_last = any(
        is_channels_last(e.weight) for e in module.modules() if isinstance(e, nn.Conv2d)
    )
    prefers_last = any(each._options.quantize for each in layers) and not stays_last
    return _Program(program[::-1], prefers_last)


def _fused(traced: list[Step]) -> dict[int, Step]:
    """The steps by number. One that takes over others stands in the place of the last of them."""
    uses = Counter(each for step in traced for each in step.inputs)
    steps: dict[int, Step] = {}
    for number, step in enumerate(traced, 1):
        steps[number] = _started(step) or step
        for source in (each for each in step.inputs if each and uses[each] == 1):
            if isinstance(steps[source].call, _Fused) and (
                whole := _extended(steps[source], step, source)
            ):
                steps[number] = whole
                del steps[source]
                break
    return steps


def _started(step: Step) -> Step | None:
    layer = step.call
    if not _is_frozen_convolution(layer) or layer.padding_mode != "zeros":
        return None
    found = convolution.parse(layer.weight.shape[2:], layer.stride, layer.padding, layer.dilation)
    return None if found is None or found[1] else step._replace(call=_Fused(layer, found[0]))


def _extended(first: Step, second: Step, between: int) -> Step | None:
    """One step for two, if the second can be part of the first's epilogue."""
    fused, call = first.call, second.call
    if call is torch.relu:
        fused.rectifies = True
        return first
    if fused.rectifies or len(first.inputs) > 1:
        return None
    if call is operator.add:
        return Step(fused, (*first.inputs, *(each for each in second.inputs if each != between)))
    is_fixed_norm = isinstance(call, nn.BatchNorm2d) and call.running_var is not None
    if (
        is_fixed_norm
        and fused.norm is None
        and len(call.running_var) == fused.layer.weight.shape[0]
    ):
        fused.norm = call
        return first
    return None
