"""A frozen weight as a compiled graph sees it: one plain tensor of bytes, and a description.

The two say everything, so a product needs nothing else. One tensor, and not one for each array,
keeps a model's graph to as many inputs as the stock one has, and so to as many guards.
"""

import dataclasses
import json
import weakref
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from ...backends.contract import Layout, Problem, Stored
from ...backends.convolution import operation_for
from ...backends.registry import BACKENDS
from ...host import devices
from ...host.modes import unwatched
from ...kernels.cpu.frame.blocks import round_up
from ...ops.planned import PlannedWeight
from ...options import Options
from ...planning.analysis import estimator_for
from ...planning.planner import Selection
from ...weights.filters import Filter
from ...weights.formats import FORMATS
from ...weights.matrix import dtype_name
from ...weights.memory import fresh
from ...weights.spread import Spread
from ...weights.structure import Structure

ALIGNMENT = 256  # bytes, from the tensor's start to each array's

# The plan for each live tensor, by its id, with the address and description that it was made for.
_plans: dict[int, tuple[int, str, PlannedWeight]] = {}
# A cache whose keys may hold the ids of such tensors. It is emptied whenever one is freed.
by_identity: dict[Any, Any] = {}


class Flat(NamedTuple):
    data: Tensor
    description: str  # JSON
    shape: tuple[int, ...]  # (out, in), or a convolution's own
    dtype_name: str
    is_channels_last: bool

    @property
    def dtype(self) -> torch.dtype:
        return getattr(torch, self.dtype_name)

    @property
    def device(self) -> torch.device:
        return self.data.device


def flatten(planned: PlannedWeight) -> Flat:
    """Move a weight's arrays into one tensor. The weight goes on running on that memory."""
    planned.load_kernels()  # which changes the layouts if it fails
    problem, size = planned.estimator.problem, 0
    arrays: list[Tensor] = []
    layouts = []
    with unwatched():
        for layout in planned.selection.layouts:
            tensors, places = planned.stored[layout].tensors, []
            for each in tensors:
                places.append((size, dtype_name(each.dtype), each.shape, each.stride()))
                size += round_up(each.nbytes, ALIGNMENT)
            arrays += tensors
            layouts.append((planned.stored[layout].metadata, places))
        data = nn.Parameter(_empty(size + ALIGNMENT, planned.device), requires_grad=False)
        targets = [_view(data, *place) for _, places in layouts for place in places]
        for target, array in zip(targets, arrays, strict=True):
            target.copy_(array)
        devices.wait(planned.device)
        planned.stored = _stored(data, planned.selection.layouts, layouts, problem)
    description = json.dumps([_facts(planned), layouts], separators=(",", ":"))
    _remember(data, description, planned)
    shape = problem.filter.weight_shape(planned.shape) if problem.filter else planned.shape
    is_last = problem.filter is not None and problem.filter.is_channels_last
    return Flat(data, description, shape, dtype_name(planned.dtype), is_last)


def planned_for(data: Tensor, description: str) -> PlannedWeight:
    """The weight in this tensor. For a copy of one that `flatten` made, it is put together anew."""
    known = _plans.get(id(data))
    if known is not None and known[0] == data.data_ptr() and known[1] == description:
        return known[2]
    facts, layouts = json.loads(description)
    problem = _problem(facts, data.device)
    backends = tuple(BACKENDS[name] for name in facts["backends"])
    held = {backend.layout.name: backend.layout for backend in backends}
    selection = Selection(tuple(held[name] for name in facts["layouts"]), backends, data.nbytes)
    with unwatched():
        stored = _stored(data, selection.layouts, layouts, problem)
    planned = PlannedWeight(stored, estimator_for(problem), selection, Options(frozen=True))
    _remember(data, description, planned)
    return planned


def _forget(key: int) -> None:
    _plans.pop(key, None)
    by_identity.clear()


def _remember(data: Tensor, description: str, planned: PlannedWeight) -> None:
    """Keep the plan for as long as the tensor lives. It holds the memory, and not that object."""
    if id(data) not in _plans:
        weakref.finalize(data, _forget, id(data))
    _plans[id(data)] = data.data_ptr(), description, planned


def _empty(size: int, device: torch.device) -> Tensor:
    if device.type == "cpu":
        return fresh((size,), torch.uint8)
    return torch.empty(size, dtype=torch.uint8, device=device)


def _view(data: Tensor, start: int, dtype: str, shape: Any, strides: Any) -> Tensor:
    return data.detach()[start:].view(getattr(torch, dtype)).as_strided(shape, strides)


def _stored(
    data: Tensor, layouts: tuple[Layout, ...], parts: Any, problem: Problem
) -> dict[Layout, Stored]:
    return {
        layout: layout.assembled([_view(data, *place) for place in places], metadata, problem)
        for layout, (metadata, places) in zip(layouts, parts, strict=True)
    }


def _facts(planned: PlannedWeight) -> dict[str, Any]:
    problem = planned.estimator.problem
    return {
        "layouts": [layout.name for layout in planned.selection.layouts],
        "backends": [backend.name for backend in planned.selection.backends],
        "structure": dataclasses.astuple(problem.structure),
        "filter": problem.filter and dataclasses.astuple(problem.filter),
        "format": problem.format.name,
        "dtype": dtype_name(problem.dtype),
        "working_set": problem.working_set,
        "padding": problem.spread.padding,
    }


def _problem(facts: dict[str, Any], device: torch.device) -> Problem:
    def with_tuples(fields: list[Any]) -> list[Any]:
        return [tuple(each) if isinstance(each, list) else each for each in fields]

    structure, dtype = Structure(*with_tuples(facts["structure"])), getattr(torch, facts["dtype"])
    problem = Problem.here(structure, dtype, device, facts["working_set"], FORMATS[facts["format"]])
    operation = operation_for(facts["filter"] and Filter(*with_tuples(facts["filter"])))
    spread = Spread(facts["padding"])
    return dataclasses.replace(problem, spread=spread, operation=operation, is_frozen=True)
