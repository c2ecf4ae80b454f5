"""The operators that stand for a prepared weight's products in a compiled graph.

A graph finds the weight by a handle, so one graph serves every matrix of the same shape. A `kind`
is one of `torch.sparse.mm`'s reductions for `W @ b`, or "linear" for `b @ W.T`.
"""

from typing import Any

import torch
from torch import Tensor

from ..host import torch_private
from ..host.modes import may_trace_operators
from ..ops import handles
from ..ops.sparse import compute, reductions
from ..ops.sparse.entries import Entries
from . import products
from .prepared import Prepared

_library = torch.library.Library("sparsekit", "FRAGMENT")
_MATRIX = "Tensor handle, Tensor? values, bool is_transposed, str kind"
for _schema in [
    f"matrix_product({_MATRIX}, Tensor b, SymInt height) -> Tensor",
    f"matrix_gradients({_MATRIX}, Tensor? b, Tensor grad, SymInt width, bool[] needs) "
    "-> (Tensor, Tensor)",
]:
    _library.define(_schema, tags=(torch.Tag.cudagraph_unsafe,))  # a handle is read on the host

PRODUCT = torch.ops.sparsekit.matrix_product.default
GRADIENTS = torch.ops.sparsekit.matrix_gradients.default


def takes(b: Any) -> bool:
    """Whether a product with this dense operand is being compiled, and may use the operators."""
    if not (torch.compiler.is_compiling() and isinstance(b, Tensor)):
        return False
    return b.layout is torch.strided and not b.is_nested and may_trace_operators()


def operand(prepared: Prepared, values: Tensor | None, is_transposed: bool) -> products.Own:
    """What `products` takes for the matrix."""
    own = prepared.planned if values is None else prepared.entries(values)
    return products.transposed(own) if is_transposed else own


def _entries(prepared: Prepared, values: Tensor | None, is_transposed: bool) -> Entries:
    entries = prepared.entries(values)
    return entries.transposed() if is_transposed else entries


def product(
    prepared: Prepared, values: Tensor | None, is_transposed: bool, kind: str, b: Tensor
) -> Tensor:
    """The product with a matrix b, in eager mode."""
    if values is None:
        prepared = prepared.suited_to(b.dtype)
    if kind not in ("sum", "linear"):
        return reductions.reduced(_entries(prepared, values, is_transposed), b, kind)
    own = operand(prepared, values, is_transposed)
    return products.matmul(own, b) if kind == "sum" else products.linear(b, own, None)


def _matrix_product(handle: Tensor, *others: Any) -> Tensor:
    with torch.no_grad(), torch_private.without_autocast():
        return product(handles.behind(handle), *others[:-1]).contiguous()


def _matrix_gradients(
    handle: Tensor,
    values: Tensor | None,
    is_transposed: bool,
    kind: str,
    b: Any,
    grad: Tensor,
    _: int,
    needs: list[bool],
) -> tuple[Tensor, ...]:
    """The gradients of the values and of b. One that is not needed is empty."""
    prepared, found = handles.behind(handle), [None, None]
    if values is None:
        prepared = prepared.suited_to(grad.dtype)
    with torch.no_grad(), torch_private.without_autocast():
        if kind not in ("sum", "linear"):
            a = _entries(prepared, values, is_transposed)
            found = list(reductions.gradients(a, b, grad, kind, False, needs))
        else:
            if needs[0]:
                pattern = _entries(prepared, values, is_transposed).pattern
                left, right = (grad, b) if kind == "sum" else (grad.T, b.T)
                found[0] = compute.sampled(pattern, left, right)  # type: ignore[call-overload]
            if needs[1]:
                found[1] = product(prepared, values, not is_transposed, kind, grad)  # type: ignore[call-overload]
    return tuple(grad.new_empty(0) if each is None else each.contiguous() for each in found)


def _result(kind: str, b: Tensor, size: int) -> Tensor:
    return b.new_empty((b.shape[0], size) if kind == "linear" else (size, b.shape[1]))


def _fake_gradients(
    _: Tensor, values: Any, __: bool, kind: str, b: Any, grad: Tensor, width: int, needs: list[bool]
) -> tuple[Tensor, Tensor]:
    of_b = _result(kind, grad, width) if needs[1] else grad.new_empty(0)
    return grad.new_empty(values.shape if needs[0] else 0), of_b


def _save(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    handle, values, is_transposed, kind, b, _ = inputs
    ctx.needs = [values is not None and values.requires_grad, b.requires_grad]
    ctx.settings, ctx.width = (is_transposed, kind), b.shape[kind == "linear"]
    ctx.save_for_backward(handle, values, b if ctx.needs[0] or kind in ("amax", "amin") else None)


def _backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
    handle, values, b = ctx.saved_tensors
    both = GRADIENTS(handle, values, *ctx.settings, b, grad, ctx.width, ctx.needs)
    of_values, of_b = (each if need else None for each, need in zip(both, ctx.needs, strict=True))
    return None, of_values, None, None, of_b, None


_library.impl("matrix_product", _matrix_product, "CompositeExplicitAutograd")
_library.impl("matrix_gradients", _matrix_gradients, "CompositeExplicitAutograd")
torch.library.register_fake(PRODUCT, lambda *given: _result(*given[3:]), lib=_library)
torch.library.register_fake(GRADIENTS, _fake_gradients, lib=_library)
torch.library.register_autograd(PRODUCT, _backward, setup_context=_save, lib=_library)
