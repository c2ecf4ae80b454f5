"""Keep the result of PyG's `gcn_norm`, which takes longer than the product that uses it."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from ...host.modes import unwatched
from ...ops.planned import remember
from ...weights.memory import is_plain
from . import checks, memory
from .graph import MOST_FORMS, Snapshot
from .memory import Memory


def gcn_norm(
    own: Memory,
    is_trusted: bool,
    stock: Callable[..., Any],
    edge_index: Any,
    edge_weight: Any = None,
    *args: Any,
    **kwargs: Any,
) -> Any:
    """PyG's `gcn_norm`, worked out once for a graph and its weights.

    A caller that `is_trusted` not to write behind torch's back gets the very result that is kept.
    """
    if is_plain(edge_index) and edge_index.numel() < 2 * memory.FEWEST_NORMALISED:
        return stock(edge_index, edge_weight, *args, **kwargs)
    if (parts := checks.compressed(edge_index)) is not None:
        indices, weights = parts[:2], parts[2:]
    else:
        indices, weights = [edge_index], [] if edge_weight is None else [edge_weight]
    is_fixed = all(is_plain(each) and not each.requires_grad for each in [*indices, *weights])
    settings = *args, *kwargs.values()
    if not (is_fixed and all(map(_is_constant, settings)) and checks.is_untraced(indices[0])):
        return stock(edge_index, edge_weight, *args, **kwargs)
    graph, shape = own.graph(edge_index, indices), edge_index.shape
    key = edge_index.layout, shape, settings, tuple(kwargs), torch.get_default_dtype()
    given, made, result = graph.normalised.get(key, [None] * 3)
    if given is None or not (made.is_intact and given.equals(weights)):
        given = Snapshot(weights)
        with unwatched():
            result = _unshared(stock(edge_index, edge_weight, *args, **kwargs), edge_index)
        made = Snapshot(checks.compressed(result[0]) or result, owned=True)
        if parts is None:
            memory.adopt(result[0])
        remember(graph.normalised, key, (given, made, result), MOST_FORMS)
    return (
        result if is_trusted else tuple(each if each is None else each.clone() for each in result)
    )


def _is_constant(setting: Any) -> bool:
    return setting is None or isinstance(setting, int | str | torch.dtype)


def _unshared(result: tuple[Tensor, Any], given: Tensor) -> tuple[Tensor, Any]:
    """`gcn_norm`'s result, on memory of its own. With no loops to add, it has the given indices."""
    edges, weights = result
    if edges.layout is torch.strided and edges is not given:
        return edges.contiguous(), weights
    return edges.clone(memory_format=torch.contiguous_format if edges is given else None), weights
