"""The operators that stand for a graph layer's aggregation in a compiled graph.

They find the layer's `Memory` by a handle, and recognise the edges when they run.
"""

from typing import Any

import torch
from torch import Tensor

from ...backends.cuda.csr import MOST_ITEMS
from ...errors import InvalidValueError
from ...ops import handles
from ...ops.sparse import reductions
from ...ops.sparse.entries import Entries
from .graph import Form

_library = torch.library.Library("sparsekit", "FRAGMENT")
_OPERANDS = "Tensor handle, Tensor edges, Tensor? weights, Tensor b"
_SETTINGS = "SymInt targets, bool is_reversed, SymInt heads, str reduce"
_library.define(f"graph_product({_OPERANDS}, {_SETTINGS}) -> Tensor")
_library.define(
    f"graph_gradients({_OPERANDS}, {_SETTINGS}, Tensor grad, bool[] needs) -> (Tensor, Tensor)"
)

PRODUCT = torch.ops.sparsekit.graph_product.default
GRADIENTS = torch.ops.sparsekit.graph_gradients.default


def _matrix(
    handle: Tensor, edges: Tensor, weights: Any, b: Tensor, targets: int, *others: Any
) -> tuple[Entries, Tensor]:
    """The adjacency matrix, and which weight each of its entries has."""
    is_reversed, heads = others
    form = Form((targets, len(b) // heads), is_reversed, heads)
    if (adjacency := handles.behind(handle).graph(edges, [edges]).adjacency(form)) is None:
        raise InvalidValueError(
            f"edge_index has indices from {int(edges.min())} to {int(edges.max())}, and there are "
            f"{form.shape[1]} source nodes and {targets} target nodes; every edge must join two, "
            f"and a compiled layer takes at most {MOST_ITEMS // heads:,} nodes and edges together"
        )
    return adjacency.entries(weights, b.dtype, is_fixed=heads == 1), adjacency.order


def _graph_product(*given: Any) -> Tensor:
    with torch.no_grad():
        return reductions.reduced(_matrix(*given[:7])[0], given[3], given[7], shares_ties=True)


def _graph_gradients(*given: Any) -> tuple[Tensor, Tensor]:
    """The gradients of the weights and of b. One that is not needed is empty."""
    b, (reduce, grad, needs) = given[3], given[7:]
    with torch.no_grad():
        a, order = _matrix(*given[:7])
        of_values, of_b = reductions.gradients(a, b, grad, reduce, True, needs)
        of_weights = b.new_empty(len(order) * needs[0])
        if needs[0]:
            of_weights[order] = of_values
    return of_weights, of_b if needs[1] else b.new_empty(0)


def _fake_product(*given: Any) -> Tensor:
    b, targets, _, heads = given[3:7]
    return b.new_empty(targets * heads, b.shape[1])


def _fake_gradients(*given: Any) -> tuple[Tensor, Tensor]:
    (weights, b), needs = given[2:4], given[9]
    return b.new_empty(weights.shape if needs[0] else 0), b.new_empty(b.shape if needs[1] else 0)


def _save(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    ctx.save_for_backward(*inputs[:4])
    ctx.settings = inputs[4:]
    ctx.needs = [each is not None and each.requires_grad for each in inputs[2:4]]


def _backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
    both = GRADIENTS(*ctx.saved_tensors, *ctx.settings, grad, ctx.needs)
    needed = (each if need else None for each, need in zip(both, ctx.needs, strict=True))
    return None, None, *needed, None, None, None, None


_library.impl("graph_product", _graph_product, "CompositeExplicitAutograd")
_library.impl("graph_gradients", _graph_gradients, "CompositeExplicitAutograd")
torch.library.register_fake(PRODUCT, _fake_product, lib=_library)
torch.library.register_fake(GRADIENTS, _fake_gradients, lib=_library)
torch.library.register_autograd(PRODUCT, _backward, setup_context=_save, lib=_library)
