"""Call a whole model, but compute only one of its blocks.

The model's own `forward` runs from start to end, so its locks, state and glue work as usual. Blocks
before the wanted one return what they did last time. Where nothing still needs that, they return
zeros, as do all the blocks after it. So neither time nor memory grows with a block's place.
"""

import contextlib
import functools
import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from ..host import nested
from . import passes
from .trace import Blank, Run, Trace

SAMPLED = 1024  # numbers of each layer's x, to tell whether two passes agree
_TO_PYTHON = {"item", "tolist", "numpy", "__bool__", "__int__", "__float__", "__index__"}


class Replay:
    """One batch's way through the blocks."""

    def __init__(self, trace: Trace, order: list[nn.Module], last_uses: list[float]) -> None:
        self.trace, self._order, self._last_uses = trace, order, last_uses
        self._places = {block: place for place, block in enumerate(order)}
        self._results = [trace.visits[block].result for block in order]
        self._kept: dict[int, Any] = {}  # the results that are still needed, by place
        self._done = 0  # how many blocks have been run for good

    def run(self, block: nn.Module, run: Run, is_final: bool) -> None:
        """Compute a block, and any before it that are not done. `is_final` makes it done too."""
        if (wanted := self._places.get(block)) is None:
            return
        zeros: dict[Any, Tensor] = {}
        has_run = False

        def blank(each: Blank) -> Tensor:
            if each.facts not in zeros:
                zeros[each.facts] = each.zeros()
            return zeros[each.facts]

        def handle(module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
            nonlocal has_run
            place = self._places[module]
            if place in self._kept:
                return _copied(self._kept[place])  # the model may write to it
            if not self._done <= place <= wanted:
                return nested.replaced(self._results[place], Blank, blank)
            result = passes.really(module, args, kwargs)
            if place < wanted or is_final:
                self._keep(place, result)
            has_run = place == wanted
            return result

        try:
            with passes.intercepting(self._order, handle):
                run(self.trace.call)
        except Exception:
            if not has_run:  # after that, the model works on zeros, and may well object
                raise

    def _keep(self, place: int, result: Any) -> None:
        self._kept[place], self._done = _copied(result), place + 1
        self._results[place] = nested.replaced(result, Tensor, Blank)
        self._kept = {i: each for i, each in self._kept.items() if self._last_uses[i] > place}


def _copied(result: Any) -> Any:
    return nested.replaced(result, Tensor, Tensor.clone)


def last_uses(trace: Trace, order: list[nn.Module], run: Run) -> list[float]:
    """For each block, the place of the last one that needs its result, perhaps through glue."""
    found: list[float] = list(range(len(order)))
    places = {block: place for place, block in enumerate(order)}
    inside: list[int] = []

    def join(function: Any, labels: list[frozenset[int]]) -> frozenset[int] | None:
        sources = frozenset().union(*labels)
        is_steering = getattr(function, "__name__", "") in _TO_PYTHON
        for source in sources if inside or is_steering else ():
            found[source] = max(found[source], inside[-1] if inside else math.inf)
        return None if inside else sources

    def handle(module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        inside.append(places[module])
        result = _copied(passes.really(module, args, kwargs))  # since it may be one of the inputs
        flow.label(result, frozenset([inside.pop()]))
        return result

    flow = passes.Flow(join)
    with passes.intercepting(order, handle), flow:
        run(trace.call)
    return found


def is_faithful(replay: Replay, blocks: Sequence[nn.Module], run: Run) -> bool:
    """Whether replaying gives each layer the x that a whole pass does.

    It does not if a block leaves state that later ones read.
    """
    trace = replay.trace
    layers = list(trace.root.depths)
    expected = samples(layers, lambda: run(trace.call))
    for block in blocks:
        own = list(trace.visits[block].depths)
        try:
            with _overwriting_state(block):
                found = samples(own, functools.partial(replay.run, block, run, is_final=True))
        except Exception:  # a model may raise anything at the zeros
            return False
        if not agree(found, {layer: expected[layer] for layer in own if layer in expected}):
            return False
    return True


@contextlib.contextmanager
def _overwriting_state(block: nn.Module) -> Iterator[None]:
    """Afterwards, call the block on zeros, so that what it keeps is as wrong as another batch's."""
    calls: list[Any] = []

    def note(_: nn.Module, *arguments: Any) -> None:
        calls.append(nested.replaced(arguments, Tensor, torch.zeros_like))

    with block.register_forward_pre_hook(note, prepend=True, with_kwargs=True):
        yield
    for args, kwargs in calls:
        with contextlib.suppress(Exception):
            block(*args, **kwargs)


def samples(layers: Iterable[nn.Module], call: Callable[[], object]) -> dict[nn.Module, Tensor]:
    """Some numbers of each layer's x during a call."""
    found: dict[nn.Module, Tensor] = {}

    def see(layer: nn.Module, x: Tensor) -> None:
        flat = x.flatten()
        found[layer] = flat[:: len(flat) // SAMPLED | 1].to("cpu", torch.float32, copy=True)

    with passes.watching(layers, see):
        call()
    return found


def agree(found: dict[nn.Module, Tensor], expected: dict[nn.Module, Tensor]) -> bool:
    def are_close(one: Tensor, other: Tensor) -> bool:
        one, other = one.nan_to_num(0, 0, 0), other.nan_to_num(0, 0, 0)
        return one.shape == other.shape and not (one - other).norm() > 1e-4 * other.norm()

    return found.keys() == expected.keys() and all(are_close(found[k], expected[k]) for k in found)
