"""Time a whole model on an example, as it is in stock PyTorch and as it would be converted.

Predictions for single layers are too rough to promise milliseconds by. So where there is room, both
forms of the model are put on in turn and run. The model is left as it was.
"""

import functools
import statistics
from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from torch import nn

from ...host import machine
from ...host.timing import SetUp, Timer
from ...nn.convert import discovery, split_experts, swap
from ...nn.convert.decide import LayerPlan
from ...nn.convert.discovery import Site
from ...nn.convert.restore import stock_class
from ...nn.example.batches import Batch, arguments_of
from ...nn.example.journal import Journal
from ...nn.example.sandbox import State, sandbox
from ...nn.frozen import folding
from ...nn.graphs import layers as graph_layers
from ...nn.layers import attention, shards
from ...nn.layers.encoders import without_nesting
from ...nn.layers.mixins import SparseLayer
from ...nn.tensor.weight import SparseWeight

LAYER_ROUNDS = 3


@dataclass(frozen=True)
class Times:
    """The seconds of one pass."""

    whole: float
    sites: dict[str, float]  # by name


@dataclass(frozen=True)
class Change:
    """What would become of one site."""

    site: Site
    make: Callable[[], None]  # converts its layers, in a sandbox

    @classmethod
    def of(cls, site: Site, layer_plan: LayerPlan) -> "Change":
        if layer_plan.stays_in_place:
            return cls(site, functools.partial(swap.take_sparse_class, site, layer_plan.options))
        weight = layer_plan.pack(site, [True])

        def make() -> None:
            for layer in site.modules:
                swap.Change(layer, weight).make()

        return cls(site, make)


def has_room(model: nn.Module) -> bool:
    """Whether a second form of the model can be held and put on."""
    weights = list(model.parameters())
    is_local = all(each.is_cpu and not shards.is_sharded(each) for each in weights)
    return is_local and 3 * discovery.dense_bytes(weights) < (machine.memory_bytes() or 0)


def time_both(
    model: nn.Module,
    found: Sequence[Site],
    changes: Sequence[Change],
    example: Batch,
    covers: Callable[[str], bool],
) -> list[Times]:
    """The times of the stock form, and those of the converted one."""
    with sandbox(model) as journal:
        given = State(model)
        given.enter_a_copy()
        with without_nesting(model):
            _make_stock(model)
        states = [State(model)]
        if any(site.experts is not None for site in found):  # to time transformers' own way too
            states[0].enter_a_copy()
            split_experts.join(model)
            states.append(State(model))
        given.enter_a_copy()
        with without_nesting(model):
            for change in changes:
                change.make()
        attention.install(model)
        graph_layers.install(model, covers)
        times = _timed(model, found, [*states, State(model)], example, journal)
    by_layers, stock = times[0], times[-2].whole
    sites = {name: own * stock / by_layers.whole for name, own in by_layers.sites.items()}
    return [Times(stock, sites), times[-1]]


def time_as_it_is(model: nn.Module, found: Sequence[Site], example: Batch) -> Times:
    with sandbox(model) as journal:
        return _timed(model, found, [State(model)], example, journal)[0]


def _make_stock(model: nn.Module) -> None:
    for part in (folding, attention, graph_layers):
        part.remove(model)
    dense = functools.cache(lambda weight: nn.Parameter(weight.backing.read()))
    for module in model.modules():
        for name, weight in module._parameters.items():
            if isinstance(weight, SparseWeight):
                module._parameters.update({name: dense(weight)})
        if isinstance(module, SparseLayer):
            module.__class__ = stock_class(module)


def _timed(
    model: nn.Module,
    found: Sequence[Site],
    states: Sequence[State],
    example: Batch,
    journal: Journal,
) -> list[Times]:
    timer = Timer().on(*(each.device for each in model.parameters()))

    def set_up(state: State | None = None) -> Callable[[], object]:
        if state is not None:
            state.enter()
        args, kwargs = arguments_of("example", example)
        return functools.partial(model, *args, **kwargs)

    for state in states:
        run = set_up(state)
        with journal.follow(model.parameters()):
            run()
    wholes = timer.race_models([functools.partial(set_up, state) for state in states])
    times = []
    for state, whole in zip(states, wholes, strict=True):
        state.enter_a_copy()
        shares = _shares(found, set_up, timer)
        times.append(Times(whole, {name: share * whole for name, share in shares.items()}))
    return times


def _shares(found: Sequence[Site], set_up: SetUp, timer: Timer) -> dict[str, float]:
    """The share of a pass that each site takes. The hooks are left for the sandbox to drop."""
    spent: dict[str, float] = defaultdict(float)

    def note(name: str, sign: int, *_: Any) -> None:
        spent[name] += sign * timer.now()

    for site in found:
        for layer in site.modules:
            layer.register_forward_pre_hook(functools.partial(note, site.name, -1), prepend=True)
            layer.register_forward_hook(functools.partial(note, site.name, 1), prepend=True)
    samples = []
    for _ in range(LAYER_ROUNDS):
        spent.clear()
        whole = timer.seconds(set_up())
        samples.append({site.name: spent[site.name] / whole for site in found})
    return {site.name: statistics.median(each[site.name] for each in samples) for site in found}
