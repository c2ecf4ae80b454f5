"""Divide a model into blocks, such as a transformer's, and each block's layers into steps."""

import graphlib
import itertools
from collections import defaultdict
from collections.abc import Hashable, Iterable, Iterator, Sequence
from dataclasses import dataclass

from torch import nn

from .trace import Trace, Visit

# In layers that follow one another. A block is run once for each, so it must not be deep.
DEEPEST_STACK, DEEPEST_BLOCK = 6, 24


@dataclass(frozen=True)
class Stage:
    block: nn.Module | None  # None for the whole model
    steps: list[list[nn.Module]]  # of layers. None in a step depends on another in it.


def orders_of(traces: Sequence[Trace]) -> list[list[nn.Module]]:
    """For each batch, the blocks that it calls, in order.

    A block is a module that returns, is called at most once, and holds no deep stack of like
    modules. All that lies between blocks, such as a residual sum, is *glue*.
    """
    divided: set[nn.Module] = set()
    for trace in traces:
        divided |= {module for module, count in trace.counts.items() if count > 1}
        divided |= {child.module for child in trace.root.children if child.children}
        divided |= {visit.module for visit in trace.root.walk() if not visit.has_returned}
        _note_deep(trace.root, divided)

    def blocks(visit: Visit) -> Iterator[nn.Module]:
        for child in visit.children:
            yield from blocks(child) if child.module in divided else [child.module]

    return [list(blocks(trace.root)) for trace in traces]


def _note_deep(visit: Visit, deep: set[nn.Module]) -> bool:
    alike = defaultdict(list)
    for child in visit.children:
        alike[type(child.module)].append(child)
    is_stack = any(len(each) > 1 and _depth(each) > DEEPEST_STACK for each in alike.values())
    inside = [_note_deep(child, deep) for child in visit.children]
    if is_deep := is_stack or any(inside) or _depth([visit]) > DEEPEST_BLOCK:
        deep.add(visit.module)
    return is_deep


def _depth(visits: Iterable[Visit]) -> int:
    return len({depth for visit in visits for depth in visit.depths.values()})


def outline(visit: Visit, blocks: set[nn.Module]) -> Hashable:
    """What a call does, but for the insides of blocks. Batches of one kind have one outline."""
    if visit.module in blocks:
        return visit.module
    return visit.operations, *(outline(child, blocks) for child in visit.children)


def stages(traces: Sequence[Trace], orders: Sequence[list[nn.Module]]) -> list[Stage] | None:
    """Every block, in an order that suits all the batches; None if there is no such order."""
    sorter = graphlib.TopologicalSorter[nn.Module]()
    for order in orders:
        for place, block in enumerate(order):
            sorter.add(block, *order[max(place - 1, 0) : place])
    try:
        blocks = list(sorter.static_order())
    except graphlib.CycleError:
        return None
    visits = [[each.visits[block] for each in traces if block in each.visits] for block in blocks]
    return [Stage(block, steps_of(own)) for block, own in zip(blocks, visits, strict=True)]


def steps_of(visits: Iterable[Visit]) -> list[list[nn.Module]]:
    """The layers inside these calls, grouped by their depth."""
    depths: dict[nn.Module, int] = {}
    for visit in visits:
        depths |= {layer: max(n, depths.get(layer, 0)) for layer, n in visit.depths.items()}
    ordered = sorted(depths, key=depths.__getitem__)
    return [list(step) for _, step in itertools.groupby(ordered, depths.__getitem__)]
