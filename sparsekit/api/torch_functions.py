"""The functions of torch's that take a `PackedWeight`, with torch's names for their arguments."""

from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from ..errors import InvalidTypeError, ShapeError
from ..host.modes import uncompiled
from ..host.torch_private import overrides
from ..ops import operands
from ..ops.sparse import reductions


def _matmul(input: Any, other: Any, *, out: Tensor | None = None) -> Tensor:
    if out is not None:
        raise InvalidTypeError("a product with a prepared matrix has no `out`; copy its result")
    return other.__rmatmul__(input) if isinstance(input, Tensor) else input.__matmul__(other)


def _method(input: Any, other: Any) -> Tensor:
    if torch.compiler.is_compiling() and not overrides.keeps_operand_order:
        return _uncompiled_matmul(input, other)  # the graph breaks, and Python runs the operator
    return _matmul(input, other)


_uncompiled_matmul = uncompiled(_matmul)


def _check_ranks(a: Any, b: Any, rank: int) -> None:
    if (len(a.shape), len(b.shape)) != (2, rank):
        raise ShapeError(
            f"a has shape {tuple(a.shape)}, and b {tuple(b.shape)}; this function takes a matrix "
            f"and a {'vector' if rank == 1 else 'matrix'}, and torch.matmul takes any others"
        )


def _mm(input: Any, mat2: Any, **out: Any) -> Tensor:
    _check_ranks(input, mat2, 2)
    return _matmul(input, mat2, **out)


def _mv(input: Any, vec: Any, **out: Any) -> Tensor:
    _check_ranks(input, vec, 1)
    return _matmul(input, vec, **out)


def _sparse_mm(sparse: Any, dense: Any, reduce: str = "sum") -> Tensor:
    if (name := reductions.checked(reduce)) == "sum":
        return _mm(sparse, dense)
    if not isinstance(dense, Tensor) or dense.layout is not torch.strided:
        raise InvalidTypeError(f"reduce={reduce!r} needs a prepared matrix times a dense tensor")
    _check_ranks(sparse, dense, 2)
    operands.check_inner_sizes(sparse.shape, dense.shape)
    return sparse._product(name, dense)


def _addmm(
    input: Any, mat1: Any, mat2: Any, *, beta: Any = 1, alpha: Any = 1, **out: Any
) -> Tensor:
    if not isinstance(input, Tensor):
        raise InvalidTypeError("addmm adds a tensor to the product; pass `to_dense()` as the first")
    y = _mm(mat1, mat2, **out)
    operands.check_bias(input, y.shape)
    if operands.autocast_dtype(y) is None:
        operands.check_kind("the input", input, y)
    y = y if alpha == 1 else y * alpha
    return y if beta == 0 else torch.add(y, input.to(y.dtype), alpha=beta)  # zero hides a NaN


def _linear(input: Tensor, weight: Any, bias: Tensor | None = None) -> Tensor:
    operands.check_tensors(input, bias)
    return weight._linear(input, bias)


_FUNCTIONS: dict[Any, Callable[..., Tensor]] = {
    torch.matmul: _matmul,
    Tensor.matmul: _method,
    Tensor.__matmul__: _method,
    torch.mm: _mm,
    Tensor.mm: _mm,
    torch.spmm: _mm,
    torch.mv: _mv,
    torch.sparse.mm: _sparse_mm,
    torch.addmm: _addmm,
    Tensor.addmm: _addmm,
    torch.sparse.addmm: _addmm,
    F.linear: _linear,
}


def call(func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    if getattr(func, "__name__", "") == "__rmatmul__":  # which Dynamo cannot find in a table
        return _matmul(args[1], args[0])
    return _FUNCTIONS[func](*args, **kwargs) if func in _FUNCTIONS else NotImplemented


overrides.mend_when_imported()
