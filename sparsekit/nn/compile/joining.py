"""Join the frozen linear products that share an input, in a graph that has no mutations."""

import json
from collections import defaultdict
from typing import Any

import torch
from torch import Tensor, fx

from ...ops import joined
from ..frozen.flat import planned_for
from .operators import FROZEN_PRODUCT

_library = torch.library.Library("sparsekit", "FRAGMENT")
_library.define(
    "joined_product(Tensor x, Tensor[] weights, Tensor?[] biases, str descriptions, int[] outputs) "
    "-> Tensor[]"
)
JOINED_PRODUCT = torch.ops.sparsekit.joined_product.default


def join(graph: fx.Graph) -> None:
    """Replace each group by one operator. A product by itself is a group of one."""
    places = {node: place for place, node in enumerate(graph.nodes)}
    groups: dict[Any, list[fx.Node]] = defaultdict(list)
    for node in graph.find_nodes(op="call_function", target=FROZEN_PRODUCT):
        x, weight, bias, settings = node.args[:4]
        if not settings and _is_usual(node):
            first = groups[x][0] if groups[x] else node
            is_ready = all(each is None or places[each] < places[first] for each in (weight, bias))
            groups[x if is_ready else node].append(node)
    for group in groups.values():
        _, weights, biases, _, descriptions = zip(*(node.args[:5] for node in group), strict=True)
        outputs = [int(node.meta["val"].shape[-1]) for node in group]
        arguments = group[0].args[0], list(weights), list(biases), json.dumps(descriptions), outputs
        with graph.inserting_before(group[0]):
            whole = graph.call_function(JOINED_PRODUCT, arguments)
            parts: Any = [fx.Proxy(whole)[i].node for i in range(len(group))]  # type: ignore[index]
        whole.meta["val"] = [node.meta["val"] for node in group]
        for node, part in zip(group, parts, strict=True):
            node.replace_all_uses_with(part, propagate_meta=True)
            graph.erase_node(node)


def _is_usual(node: Any) -> bool:
    """Whether a product's operands fit its weight. Any others are left to raise their error."""
    x, bias, y = (each and each.meta["val"] for each in (node.args[0], node.args[2], node))
    facts = json.loads(node.args[4])[0]
    if x.ndim == 0 or x.dtype != getattr(torch, facts["dtype"]):
        return False
    if x.shape[-1] != facts["structure"][0][1] or x.device != node.args[1].meta["val"].device:
        return False
    return bias is None or (bias.shape, bias.dtype, bias.device) == (
        y.shape[-1:],
        x.dtype,
        x.device,
    )


def planned_weights(weights: Any, descriptions: str) -> list[Any]:
    return list(map(planned_for, weights, json.loads(descriptions)))


def _joined_product(x: Tensor, weights: Any, biases: Any, descriptions: str, _: Any) -> Any:
    return joined.side_by_side(x, planned_weights(weights, descriptions), biases)


_library.impl("joined_product", _joined_product, "CompositeExplicitAutograd")
torch.library.register_fake(
    JOINED_PRODUCT,
    lambda x, weights, biases, _, outputs: [x.new_empty(*x.shape[:-1], n) for n in outputs],
    lib=_library,
)
