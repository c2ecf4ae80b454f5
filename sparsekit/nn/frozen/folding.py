"""Run a frozen model's blocks of convolutions from their traces, with what follows each fused in.

Within a block, int8 convolutions and pooling run channels-last. Its result is in the stock order.
"""

import contextlib
import functools
import threading
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from ...host import torch_private
from ...host.modes import is_watched
from ...weights.filters import is_channels_last
from ...weights.memory import check_memory, is_plain
from ..compile import operators
from .fusing import fused, is_frozen_convolution
from .tracing import trace
from .watch import Watch
from .wrapping import Forward


class _Caller(threading.local):
    has_watch = False  # on the whole model, so a graph that is compiled now cannot go stale


_caller = _Caller()


@contextlib.contextmanager
def under_a_watch(programs: dict["Folded", Any]) -> Iterator[None]:
    """`programs` are what each block's `refresh` gave when the watch began."""
    for block, current in programs.items():
        block._current = current  # it may have been called by itself, during a change since undone
    before, _caller.has_watch = _caller.has_watch, True
    try:
        yield
    finally:
        _caller.has_watch = before


def install(model: nn.Module) -> None:
    """Give a folded `forward` to each of the largest blocks that can have one."""
    pending = [model] if any(map(is_frozen_convolution, model.modules())) else []
    while pending:
        if "forward" in vars(module := pending.pop()):
            continue
        if _program(module) is None:
            pending += module.children()
        else:
            Folded.wrap(module)


def remove(model: nn.Module) -> None:
    Folded.unwrap(model)


class _Program(NamedTuple):
    # Each step's number, its call, its inputs, and the values that are not needed after it.
    steps: list[tuple[int, Any, tuple[int, ...], list[int]]]
    prefers_last: bool  # channels-last is faster, and the stock block would not choose it

    def run(self, x: Tensor) -> Tensor:
        is_reordered = self.prefers_last and not is_channels_last(x)
        values = {0: operators.reordered(x, True) if is_reordered else x}
        for number, call, inputs, finished in self.steps:
            values[number] = y = call(*[values[each] for each in inputs])
            for each in finished:
                del values[each]
        return operators.reordered(y, False) if is_reordered else y


def _pooled(pool: nn.MaxPool2d, x: Tensor) -> Any:
    """Channels-last pooling is several times as fast, even with two copies."""
    if is_channels_last(x):
        return nn.MaxPool2d.forward(pool, x)
    return operators.reordered(nn.MaxPool2d.forward(pool, operators.reordered(x, True)), False)


class Folded(Forward):
    """A block's `forward`. It is traced again after any change, and runs as stock if it must.

    Pickles name this class.
    """

    def __init__(self, module: nn.Module, inner: None = None) -> None:
        super().__init__(module, inner)
        self._current: tuple[Watch, _Program | None] | None = None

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
        return None if watch.needs_gradients() else program


def _program(module: nn.Module) -> _Program | None:
    """The block's steps, fused; or None if it has none that gain."""
    if type(module) is nn.MaxPool2d and not module.return_indices:
        return _Program([(1, functools.partial(_pooled, module), (0,), [0])], False)
    has_layers = module._modules and any(map(is_frozen_convolution, module.modules()))
    traced = (trace(module) if has_layers else None) or []
    layers: list[Any] = [step.call for step in traced if is_frozen_convolution(step.call)]
    if not layers:
        return None
    steps, later, program = fused(traced), {0}, []
    for number, step in reversed(steps.items()):
        program.append((number, *step, [each for each in set(step.inputs) if each not in later]))
        later.update(step.inputs)
    stays_last = any(
        is_channels_last(e.weight) for e in module.modules() if isinstance(e, nn.Conv2d)
    )
    prefers_last = any(each._options.quantize for each in layers) and not stays_last
    return _Program(program[::-1], prefers_last)
