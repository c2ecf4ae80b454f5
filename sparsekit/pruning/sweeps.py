"""Gather some layers' inputs over all the data, from the model as it is pruned or as it was."""

from collections import defaultdict
from collections.abc import Hashable, Iterable, Sequence

from torch import Tensor, nn

from ..nn.convert import swap
from ..nn.example.sandbox import sandbox
from . import blocks, passes, replay
from .blocks import Stage
from .replay import Replay
from .targets import Target
from .trace import Run, Trace

Inputs = dict[nn.Module, dict[int, Tensor]]
"""For each layer, its x by the number of the batch."""


class Sweeps:
    """Whole passes, which suit any model. Their time grows with the square of its depth."""

    def __init__(self, model: nn.Module, traces: Sequence[Trace], run: Run) -> None:
        self._model, self._traces, self._run = model, traces, run
        self._originals: dict[Tensor, Tensor] = {}

    @property
    def stages(self) -> list[Stage]:
        return [Stage(None, [step]) for step in blocks.steps_of(t.root for t in self._traces)]

    def inputs(self, stage: Stage, layers: Iterable[nn.Module], is_dense: bool) -> Inputs:
        """Each sweep starts from the state that the model was given in."""
        gathering = _Gathering()
        with sandbox(self._model), passes.watching(layers, gathering.see):
            swap.replace_tensors(self._model, self._originals if is_dense else {})
            for trace in self._traces:
                self._run(trace.call)
                gathering.next_batch()
        return gathering.found

    def remember(self, target: Target) -> None:
        """Keep what is needed to run the dense model once this weight has been pruned."""
        self._originals[target.weight] = nn.Parameter(target.weight.detach().clone(), False)


class Replays(Sweeps):
    """Passes that compute one block each. Ask for a stage's dense inputs once, and first."""

    def __init__(self, whole: Sweeps, stages: list[Stage], replays: list[list[Replay]]) -> None:
        super().__init__(whole._model, whole._traces, whole._run)
        self._stages, self._replays = stages, replays

    @property
    def stages(self) -> list[Stage]:
        return self._stages

    def inputs(self, stage: Stage, layers: Iterable[nn.Module], is_dense: bool) -> Inputs:
        assert stage.block is not None
        gathering = _Gathering()
        with passes.watching(layers, gathering.see):
            for each in self._replays[is_dense]:
                each.run(stage.block, self._run, is_final=is_dense)
                gathering.next_batch()
        return gathering.found

    def remember(self, target: Target) -> None:
        """The dense passes have gone by it already."""


def sweeps_for(
    model: nn.Module, traces: Sequence[Trace], run: Run, needed: set[nn.Module]
) -> Sweeps:
    """Replays, if they reach the needed layers, and are faithful on one batch of each kind."""
    whole, orders = Sweeps(model, traces, run), blocks.orders_of(traces)
    stages = blocks.stages(traces, orders)
    if stages is None or needed - {layer for s in stages for step in s.steps for layer in step}:
        return whole
    if any(each.has_threads for each in traces) or _carries_state(model, traces, run):
        return whole
    uses: dict[Hashable, list[float]] = {}
    sets: list[list[Replay]] = [[], []]
    for trace, order in zip(traces, orders, strict=True):
        if (kind := blocks.outline(trace.root, set(order))) not in uses:
            with sandbox(model):
                uses[kind] = replay.last_uses(trace, order, run)
            with sandbox(model):
                if not replay.is_faithful(Replay(trace, order, uses[kind]), order, run):
                    return whole
        for own in sets:
            own.append(Replay(trace, order, uses[kind]))
    return Replays(whole, stages, sets)


def _carries_state(model: nn.Module, traces: Sequence[Trace], run: Run) -> bool:
    """Whether a pass on the first batch changes what the layers get on the last."""
    found = []
    for earlier in ([], traces[:1]):
        with sandbox(model):
            for trace in earlier:
                run(trace.call)
            found.append(replay.samples(traces[-1].root.depths, lambda: run(traces[-1].call)))
    return not replay.agree(*found)


class _Gathering:
    """Copies of layers' inputs, since a model may write to them. Layers share what they shared."""

    def __init__(self) -> None:
        self.found: Inputs = defaultdict(dict)
        self._batch = 0
        self._copies: dict[Tensor, Tensor] = {}

    def see(self, layer: nn.Module, x: Tensor) -> None:
        if x not in self._copies or not self._copies[x].equal(x):
            self._copies[x] = x.clone()
        self.found[layer][self._batch] = self._copies[x]

    def next_batch(self) -> None:
        self._batch += 1
        self._copies.clear()
