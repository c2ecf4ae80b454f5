"""The sparse products that stand in for PyG's `propagate` and `spmm`.

Those that return None leave the call to PyG, which then also raises any error.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from ...host import torch_private
from ...host.modes import is_recorded, uncompiled
from ...ops import handles
from ...ops.sparse import raw, reductions, unsorted
from ...ops.sparse.entries import Entries
from ...ops.sparse.unsorted import Direction
from . import checks, compiled, kinds, memory, messages
from .graph import Form
from .memory import Memory

REDUCTIONS = {"add": "sum", "sum": "sum", "mean": "mean", "max": "amax", "min": "amin"}


def propagate(
    layer: Any, names: kinds.Arguments, edge_index: Any, size: Any, given: dict[str, Any]
) -> Any:
    """`layer.propagate` for a list of edges."""
    if not torch.compiler.is_compiling() and torch_private.is_jit_tracing():
        return None
    source: Any = given.get(names.source)
    x: Any
    x, paired = source if isinstance(source, tuple | list) and len(source) == 2 else (source, None)
    if (
        (edges := checks.plain_edges(edge_index)) is None
        or not isinstance(x, Tensor)
        or x.is_nested
    ):
        return None
    if not -x.ndim <= layer.node_dim < x.ndim or x.numel() == 0:
        return None
    node_dim, count = layer.node_dim % x.ndim, edges.shape[1]
    numbers = x.numel() // x.shape[node_dim] * count
    is_compiling = torch.compiler.is_compiling()
    is_large = is_compiling or memory.is_large(x, numbers)
    if not (is_large or x.is_cpu):
        return None
    if not (checks.is_dense(x) and x.device == edges.device and checks.is_unobserved(layer, x)):
        return None
    reduce = kinds.reduction_of(layer)
    if reduce is None or any(name not in given for name in names.message + names.update):
        return None
    is_reversed = layer.flow != "source_to_target"
    shape = _shape(layer._check_input(edge_index, size), x, paired, layer.node_dim, is_reversed)
    if shape is None or (not x.is_cpu and reduce in ("amax", "amin")):
        return None
    if (weighted := _message(layer, names, given)) is None:
        return None
    weights, heads = weighted.weights, 1
    if weights is not None:
        heads = messages.heads_of(weights, x, node_dim, count) if checks.is_dense(weights) else None  # type: ignore[assignment]
    if heads is None:
        return None
    x, weights = messages.promoted(x, weights)
    b, form = messages.as_matrix(x, node_dim, heads), Form(shape, is_reversed, heads)
    if is_compiling:
        y = compiled.PRODUCT(layer._graphs, edges, weights, b, shape[0], is_reversed, heads, reduce)
    elif numbers <= memory.MOST_UNSORTED and _may_stay_unsorted(form, weights, b, reduce):
        y = _unsorted_product(
            edges, Direction(shape, 1 - is_reversed), weights, b, reduce == "mean"
        )
    else:
        y = _product(layer, edge_index, edges, form, weights, b, reduce) if is_large else None
    if y is None:
        return None
    return layer.update(messages.like(y, x, node_dim), **{n: given[n] for n in names.update})


def _may_stay_unsorted(form: Form, weights: Tensor | None, b: Tensor, reduce: str) -> bool:
    if not (b.is_cpu and b.dtype in unsorted.DTYPES and form.heads == 1):
        return False
    if weights is None:
        return reduce in ("sum", "mean")
    return reduce == "sum" and not is_recorded(weights)


_unsorted_product = uncompiled(unsorted.product)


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
    if not (checks.is_dense(other) and other.ndim == 2 and _is_worth_preparing(src, other, reduce)):
        return stock(src, other, reduce)
    name = REDUCTIONS.get(str(reduce))
    parts = checks.compressed(src) if checks.is_untraced(other) else None
    if name is None or parts is None or torch_private.is_any_autocast_enabled():
        return stock(src, other, reduce)
    *indices, values = parts
    fits = (src.shape[1], src.dtype, src.device) == (len(other), other.dtype, other.device)
    if fits and (other.is_cpu or name not in ("amax", "amin")):
        pattern = own.graph(src, indices).pattern(tuple(src.shape), src.layout is torch.sparse_csc)
        return reductions.reduced(Entries(pattern, values), other, name)
    return stock(src, other, reduce)


def _is_worth_preparing(matrix: Any, other: Tensor, reduce: Any) -> bool:
    if not isinstance(matrix, Tensor) or matrix.layout not in raw.COMPRESSED:
        return False
    # For the gradient of a sum, torch sorts the matrix too.
    is_sorted = reduce in ("sum", "add") and other.requires_grad and torch.is_grad_enabled()
    numbers = matrix._nnz() * other.shape[1]
    return memory.is_large(other, numbers if is_sorted else numbers // memory.CSR_FACTOR)
