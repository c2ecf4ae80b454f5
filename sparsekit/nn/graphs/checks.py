"""Tell whether a call's operands suit the kernels, and whether anything is watching it."""

from typing import Any

import torch
from torch import Tensor

from ...backends.cuda.csr import MOST_ITEMS
from ...host import devices, torch_private
from ...host.modes import is_watched, may_trace_operators
from ...weights.matrix import FLOATS
from ...weights.memory import is_plain

HOOKS = [
    f"_{step}_forward_{when}hooks"
    for step in ("propagate", "message", "aggregate", "message_and_aggregate")
    for when in ("pre_", "")
]


def plain_edges(edge_index: Any) -> Tensor | None:
    if not isinstance(edge_index, Tensor) or edge_index.layout is not torch.strided:
        return None
    if type(edge_index) is not Tensor:
        if torch.compiler.is_compiling() or type(edge_index).__name__ != "EdgeIndex":
            return None
        edge_index = edge_index.as_tensor()  # type: ignore[attr-defined]
    is_usual = edge_index.ndim == 2 and edge_index.shape[0] == 2
    return edge_index if is_usual and edge_index.dtype in (torch.int64, torch.int32) else None


def compressed(matrix: Any) -> list[Tensor] | None:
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


def is_dense(tensor: Any) -> bool:
    """Whether it is an ordinary tensor of floats, on a device that has kernels."""
    if torch.compiler.is_compiling():
        is_usual = type(tensor) in (Tensor, torch.nn.Parameter) and tensor.layout is torch.strided
    else:
        is_usual = is_plain(tensor)
    return is_usual and tensor.dtype in FLOATS and (tensor.is_cpu or tensor.is_cuda)


def is_unobserved(layer: Any, x: Tensor) -> bool:
    """Whether nothing needs to see the messages, or the operations that would make them."""
    if layer.explain or layer.decomposed_layers != 1 or "aggregate" in vars(layer):
        return False
    aggregation = layer.aggr_module
    if aggregation._forward_hooks or aggregation._forward_pre_hooks:
        return False
    if aggregation._backward_hooks or aggregation._backward_pre_hooks:
        return False
    return not (has_hooks(layer) or any(torch_private.global_hooks())) and is_untraced(x)


def has_hooks(layer: Any) -> bool:
    """Whether the user's code sees its edges or its messages."""
    for name in HOOKS:  # noqa: SIM110
        if getattr(layer, name):
            return True
    return False


def is_untraced(x: Tensor) -> bool:
    if torch.compiler.is_compiling():
        return x.is_cpu and may_trace_operators()
    return not (
        torch_private.is_forward_ad_active() or is_watched() or devices.is_capturing(x.device)
    )
