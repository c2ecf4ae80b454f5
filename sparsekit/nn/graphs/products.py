"""The sparse products that stand in for PyG's `propagate`, `spmm` and `gcn_norm`.

Those that return None leave the call to PyG, which then also raises any error.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from ...backends.cuda.csr import MOST_ITEMS
from ...host import devices, torch_private
from ...host.modes import is_watched, uncompiled, unwatched
from ...ops import handles
from ...ops.planned import remember
from ...ops.sparse import reductions
from ...ops.sparse.entries import Entries
from ...weights.matrix import FLOATS
from ...weights.memory import is_plain
from . import compiled, kinds, memory, messages
from .graph import MOST_FORMS, Form, Snapshot
from .memory import Memory

REDUCTIONS = {"add": "sum", "sum": "sum", "mean": "mean", "max": "amax", "min": "amin"}
_COMPRESSED = torch.sparse_csr, torch.sparse_csc
HOOKS = [
    f"_{step}_forward_{when}hooks"
    for step in ("propagate", "message", "aggregate", "message_and_aggregate")
    for when in ("pre_", "")
]


def propagate(
    layer: Any, names: kinds.Arguments, edge_index: Any, size: Any, given: dict[str, Any]
) -> Any:
    """`layer.propagate` for a list of edges."""
    if not torch.compiler.is_compiling() and torch_private.is_jit_tracing():
        return None
    source: Any = given.get(names.source)
    x: Any
    x, paired = source if isinstance(source, tuple | list) and len(source) == 2 else (source, None)
    if (edges := _plain_edges(edge_index)) is None or not isinstance(x, Tensor) or x.is_nested:
        return None
    if not -x.ndim <= layer.node_dim < x.ndim or x.numel() == 0:
        return None
    node_dim, count = layer.node_dim % x.ndim, edges.shape[1]
    numbers = x.numel() // x.shape[node_dim] * count
    if not (torch.compiler.is_compiling() or memory.is_large(x, numbers)):
        return None
    if (
        (reduce := kinds.reduction_of(layer)) is None
        or not _is_dense(x)
        or x.device != edges.device
    ):
        return None
    if not _is_unobserved(layer, x) or any(
        name not in given for name in names.message + names.update
    ):
        return None
    is_reversed = layer.flow != "source_to_target"
    shape = _shape(layer._check_input(edge_index, size), x, paired, layer.node_dim, is_reversed)
    if shape is None or (not x.is_cpu and reduce in ("amax", "amin")):
        return None
    if (weighted := _message(layer, names, given)) is None:
        return None
    weights, heads = weighted.weights, 1
    if weights is not None:
        heads = messages.heads_of(weights, x, node_dim, count) if _is_dense(weights) else None  # type: ignore[assignment]
    if heads is None:
        return None
    x, weights = messages.promoted(x, weights)
    b, form = messages.as_matrix(x, node_dim, heads), Form(shape, is_reversed, heads)
    if torch.compiler.is_compiling():
        y = compiled.PRODUCT(layer._graphs, edges, weights, b, shape[0], is_reversed, heads, reduce)
    elif (y := _product(layer, edge_index, edges, form, weights, b, reduce)) is None:
        return None
    return layer.update(messages.like(y, x, node_dim), **{n: given[n] for n in names.update})


@uncompiled
def _product(
    layer: Any, holder: Tensor, edges: Tensor, form: Form, weights: Any, b: Tensor, reduce: str
) -> Tensor | None:
    adjacency = handles.behind(layer._graphs).graph(holder, [edges]).adjacency(form)
    if adjacency is None:
        return None
    a = adjacency.entries(weights, b.dtype, is_fixed=form.heads == 1)
    is_saved = a.values.requires_grad or (b.requires_grad and reduce in ("amax", "amin"))
    if is_saved and torch.is_grad_enabled():
        b = b.clone()  # PyG saves the gathered rows, so its callers may go on to write to x
    return reductions.reduced(a, b, reduce, shares_ties=True)


def _plain_edges(edge_index: Any) -> Tensor | None:
    if not isinstance(edge_index, Tensor) or edge_index.layout is not torch.strided:
        return None
    if type(edge_index) is not Tensor:
        if torch.compiler.is_compiling() or type(edge_index).__name__ != "EdgeIndex":
            return None
        edge_index = edge_index.as_tensor()  # type: ignore[attr-defined]
    is_usual = edge_index.ndim == 2 and edge_index.shape[0] == 2
    return edge_index if is_usual and edge_index.dtype in (torch.int64, torch.int32) else None


def _is_dense(tensor: Any) -> bool:
    """Whether it is an ordinary tensor of floats, on a device that has kernels."""
    if torch.compiler.is_compiling():
        is_usual = type(tensor) in (Tensor, torch.nn.Parameter) and tensor.layout is torch.strided
    else:
        is_usual = is_plain(tensor)
    return is_usual and tensor.dtype in FLOATS and (tensor.is_cpu or tensor.is_cuda)


def _is_unobserved(layer: Any, x: Tensor) -> bool:
    """Whether nothing needs to see the messages, or the operations that would make them."""
    if layer.explain or layer.decomposed_layers != 1 or "aggregate" in vars(layer):
        return False
    aggregation = layer.aggr_module
    if aggregation._forward_hooks or aggregation._forward_pre_hooks:
        return False
    if aggregation._backward_hooks or aggregation._backward_pre_hooks:
        return False
    return not (has_hooks(layer) or any(torch_private.global_hooks())) and _is_untraced(x)


def has_hooks(layer: Any) -> bool:
    """Whether the user's code sees its edges or its messages."""
    for name in HOOKS:  # noqa: SIM110
        if getattr(layer, name):
            return True
    return False


def _is_untraced(x: Tensor) -> bool:
    if torch_private.is_forward_ad_active():
        return False
    if torch.compiler.is_compiling():
        return x.is_cpu and not (
            torch_private.are_transforms_active() or torch_private.is_exporting()
        )
    return not (is_watched() or devices.is_capturing(x.device))


def _shape(sizes: Any, x: Tensor, paired: Any, node_dim: int, is_reversed: bool) -> Any:
    """How many targets and sources there are, or None if what was given disagrees."""
    sources, targets = (sizes[1], sizes[0]) if is_reversed else (sizes[0], sizes[1])
    if sources is not None and sources != x.shape[node_dim]:
        return None
    if isinstance(paired, Tensor):
        if not -paired.ndim <= node_dim < paired.ndim or (is_reversed and paired is not x):
            return None  # PyG's two forms of `propagate` differ on which of a reversed pair sends
        if targets is not None and targets != paired.shape[node_dim]:
            return None
        targets = paired.shape[node_dim]
    targets = x.shape[node_dim] if targets is None else targets
    return (
        (targets, x.shape[node_dim])
        if isinstance(targets, int | torch.SymInt) and targets > 0
        else None
    )


def _message(layer: Any, names: kinds.Arguments, given: dict[str, Any]) -> Any:
    arguments = {name: given[name] for name in names.message}
    try:
        result = layer.message(**arguments, **{names.source + "_j": messages.Neighbours()})
    except Exception:
        return None
    return result if isinstance(result, messages.Neighbours) else None


def spmm(own: Memory, stock: Callable[..., Any], src: Any, other: Any, reduce: Any = "sum") -> Any:
    """PyG's `spmm`. A matrix in CSR or CSC is ours."""
    if not (_is_dense(other) and other.ndim == 2 and _is_worth_preparing(src, other, reduce)):
        return stock(src, other, reduce)
    name, parts = REDUCTIONS.get(str(reduce)), _compressed(src) if _is_untraced(other) else None
    if name is None or parts is None or torch_private.is_any_autocast_enabled():
        return stock(src, other, reduce)
    *indices, values = parts
    fits = (src.shape[1], src.dtype, src.device) == (len(other), other.dtype, other.device)
    if fits and (other.is_cpu or name not in ("amax", "amin")):
        pattern = own.graph(src, indices).pattern(tuple(src.shape), src.layout is torch.sparse_csc)
        return reductions.reduced(Entries(pattern, values), other, name)
    return stock(src, other, reduce)


def _is_worth_preparing(matrix: Any, other: Tensor, reduce: Any) -> bool:
    if not isinstance(matrix, Tensor) or matrix.layout not in _COMPRESSED:
        return False
    # For the gradient of a sum, torch sorts the matrix too.
    is_sorted = reduce in ("sum", "add") and other.requires_grad and torch.is_grad_enabled()
    numbers = matrix._nnz() * other.shape[1]
    return memory.is_large(other, numbers if is_sorted else numbers // memory.CSR_FACTOR)


def _compressed(matrix: Any) -> list[Tensor] | None:
    """The offsets, indices and values of an ordinary matrix in CSR or CSC."""
    if type(matrix) not in (Tensor, torch.nn.Parameter) or matrix.ndim != 2:
        return None
    if matrix.layout is torch.sparse_csr:
        parts = [matrix.crow_indices(), matrix.col_indices(), matrix.values()]
    elif matrix.layout is torch.sparse_csc and not matrix.requires_grad:
        parts = [matrix.ccol_indices(), matrix.row_indices(), matrix.values()]
    else:
        return None
    is_usual = parts[1].ndim == 1 and parts[1].shape == parts[2].shape
    return parts if is_usual and len(parts[1]) + max(matrix.shape) <= MOST_ITEMS else None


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
    if (parts := _compressed(edge_index)) is not None:
        indices, weights = parts[:2], parts[2:]
    else:
        indices, weights = [edge_index], [] if edge_weight is None else [edge_weight]
    is_fixed = all(is_plain(each) and not each.requires_grad for each in [*indices, *weights])
    settings = *args, *kwargs.values()
    if not (is_fixed and all(map(_is_constant, settings)) and _is_untraced(indices[0])):
        return stock(edge_index, edge_weight, *args, **kwargs)
    graph, shape = own.graph(edge_index, indices), edge_index.shape
    key = edge_index.layout, shape, settings, tuple(kwargs), torch.get_default_dtype()
    given, made, result = graph.normalised.get(key, [None] * 3)
    if given is None or not (made.is_intact and given.equals(weights)):
        given = Snapshot(weights)
        with unwatched():
            result = _unshared(stock(edge_index, edge_weight, *args, **kwargs), edge_index)
        made = Snapshot(_compressed(result[0]) or result, owned=True)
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
