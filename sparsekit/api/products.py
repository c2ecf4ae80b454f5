"""`a @ b`, for operands of every kind: find the kernel, or hand them to scipy or torch."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np
import scipy.sparse
import torch
from torch import Tensor

from ..errors import InvalidTypeError
from ..host import torch_private
from ..host.modes import uncompiled
from ..kernels.cpu.jit.threads import caller
from ..ops import dispatch, operands, routes, transposes
from ..ops.linear import LINEAR
from ..ops.matmul import MATMUL
from ..ops.planned import PlannedWeight
from ..ops.sparse import linear as with_entries
from ..ops.sparse import raw
from ..ops.sparse.entries import Entries
from ..weights.matrix import FLOATS, as_tensor, dtype_name
from ..weights.sparse_input import check_indices
from . import raw_weights

Own = PlannedWeight | Entries
_NUMPY_FLOATS = np.float16, np.float32, np.float64
_TORCH_DTYPES = {np.dtype(np.float32): torch.float32, np.dtype(np.float64): torch.float64}


def matmul(a: Any, b: Any) -> Any:
    is_planned = type(a) is PlannedWeight and not torch.compiler.is_compiling()
    if is_planned and type(b) is np.ndarray and _is_of(b, a.dtype):
        tensor = as_tensor(b)
        if (route := routes.find(MATMUL, tensor, a, None)) is not None:
            return _beside_numpy(route.run, tensor, None).numpy()
    is_planned = is_planned and isinstance(b, Tensor)
    route = routes.find(MATMUL, b, a, None) if is_planned else None
    if route is None or (b.requires_grad and torch.is_grad_enabled()):
        return _by_any_route(a, b)
    return route.run(b, None)


@uncompiled
def _by_any_route(a: Any, b: Any) -> Any:
    if (y := raw.tensor_product(a, b)) is not None:
        return y
    if isinstance(b, Own) or raw.is_sparse(b):
        return _by_a_matrix(a, b)
    if isinstance(b, Tensor):
        return _by_a_tensor(a, b)
    return _beside_numpy(_by_an_array, a, _as_array(b))


def _is_of(array: np.ndarray, dtype: torch.dtype) -> bool:
    """Whether it is an ordinary array of this dtype, whose product no autocast would change."""
    is_like = type(array) is np.ndarray and _TORCH_DTYPES.get(array.dtype) is dtype
    return is_like and not torch_private.is_any_autocast_enabled()


def _beside_numpy(product: Callable[..., Any], *operands: Any) -> Any:
    """Run a product on threads that do not compete with those of NumPy."""
    before, caller.uses_numpy = caller.uses_numpy, True
    try:
        return product(*operands)
    finally:
        caller.uses_numpy = before


def _as_array(operand: Any) -> np.ndarray:
    if isinstance(operand, np.ma.MaskedArray):
        as_tensor(operand)  # which says why not
    array = np.asarray(operand)
    if array.dtype.kind not in "biufc" and not isinstance(operand, np.ndarray):
        raise InvalidTypeError(
            f"unsupported operand type {type(operand).__name__}; pass a tensor, an array, a "
            "sparse matrix or a list of numbers"
        )
    return array


def _by_an_array(a: Any, b: np.ndarray) -> Any:
    if scipy.sparse.issparse(a) and (y := raw.array_product(a, b)) is not None:
        return y
    if isinstance(a, Own | Tensor):
        operands.check_inner_sizes(a.shape, b.shape)
        own = numpy_dtype(a.dtype)
        if np.can_cast(b.dtype, own):
            return _through_tensors(a, b.astype(own, copy=False))
        a = _to_numpy(a)
    a = a if scipy.sparse.issparse(a) else _as_array(a)
    if a.ndim != 2:
        return _checked(a) @ b
    operands.check_inner_sizes(a.shape, b.shape)
    common = np.result_type(a.dtype, b.dtype)
    if isinstance(a, np.ndarray):
        if common in _NUMPY_FLOATS:
            return _through_tensors(a.astype(common, copy=False), b.astype(common, copy=False))
        return a @ b
    is_ours = common in _NUMPY_FLOATS and (b.ndim > 2 or a.format in ("csr", "csc"))
    if not is_ours:
        y = (scipy.sparse.coo_array(_checked(a)) if b.ndim > 2 else _checked(a)) @ b
        return y if b.ndim > 1 else np.reshape(y, -1)  # COO gives a scalar for one row
    entries = raw.entries_of(a, as_tensor(np.empty(0, common)).dtype)
    return _through_tensors(entries, b.astype(common, copy=False))


def numpy_dtype(dtype: torch.dtype) -> np.dtype:
    if dtype is torch.bfloat16:
        raise InvalidTypeError("a is bfloat16, which NumPy lacks; pass b as a bfloat16 tensor")
    return np.dtype(dtype_name(dtype))


def _through_tensors(a: Any, b: np.ndarray) -> np.ndarray:
    with torch.no_grad(), torch_private.without_autocast():
        return matmul(a, as_tensor(b)).numpy()


def _by_a_tensor(a: Any, b: Tensor) -> Tensor:
    raw_weight = a  # an array is passed on as one, so that it is copied for a backward pass
    if not (isinstance(a, Own | Tensor) or scipy.sparse.issparse(a)):
        a = as_tensor(raw_weight := _as_array(a))
    operands.check_inner_sizes(a.shape, b.shape)
    if raw.is_sparse(a):
        if (entries := _entries_for(a, b)) is None:
            return _by_torch(a, b)
        a = entries
    if isinstance(a, Tensor):
        if a.ndim != 2 or a.dtype not in FLOATS:
            return a @ b
        return with_entries.matmul_by(lambda x: raw_weights.linear(x, raw_weight, None), b)
    is_direct = isinstance(a, Entries) or dispatch.takes(b, None, None)
    if not is_direct or torch_private.is_any_autocast_enabled():
        return with_entries.matmul_by(lambda x: linear(x, a, None), b)
    operands.check_kind("b", b, a)
    if b.ndim > 2:  # a stack is one wider matrix
        wide = b.movedim(-2, 0)
        y = _by_a_tensor(a, wide.reshape(len(wide), math.prod(wide.shape[1:])))
        return y.view(len(y), *wide.shape[1:]).movedim(0, -2).contiguous()
    if isinstance(a, Entries):
        return a.times(b) if b.ndim == 2 else a.times(b[:, None]).squeeze(1)
    return dispatch.apply(MATMUL, b, a, None)


def _entries_for(matrix: Any, dense: Tensor) -> Entries | None:
    """A sparse operand as the kernels take it, if they do. scipy's integers suit any floats."""
    if matrix.ndim != 2:
        return None
    if isinstance(matrix, Tensor):
        return raw.entries_of(matrix) if matrix.dtype in FLOATS else None
    is_promoted = matrix.dtype.kind in "biu" and dense.dtype in FLOATS
    if not (is_promoted or matrix.dtype.type in _NUMPY_FLOATS):
        return None
    return raw.entries_of(matrix, dense.dtype if is_promoted else None, dense.requires_grad)


def linear(x: Tensor, weight: Own, bias: Tensor | None) -> Tensor:
    if isinstance(weight, Entries):
        return with_entries.linear(x, weight, bias)
    return dispatch.apply(LINEAR, x, weight, bias)


def _by_a_matrix(a: Any, b: Any) -> Any:
    """The product with a prepared or sparse b."""
    is_sparse = isinstance(a, Own) or raw.is_sparse(a)
    if not (is_sparse or isinstance(a, Tensor)):
        a = _as_array(a)
    if isinstance(a, Own | Tensor) or isinstance(b, Own | Tensor):  # or scipy says what it takes
        operands.check_inner_sizes(a.shape, b.shape)
    if isinstance(a, np.ndarray) and isinstance(b, PlannedWeight) and _is_of(a, b.dtype):
        return _beside_numpy(dispatch.apply, LINEAR, as_tensor(a), transposed(b), None).numpy()
    if isinstance(a, np.ndarray) and not scipy.sparse.issparse(b) and len(b.shape) == 2:
        left = a if a.ndim == 1 else a.mT
        y = matmul(transposed(b) if isinstance(b, Own) else _checked(b).t(), left)
        return y if a.ndim == 1 else np.ascontiguousarray(y.mT)
    if not is_sparse and isinstance(a, Tensor) and len(b.shape) == 2:
        if isinstance(b, Own):
            return linear(a, transposed(b), None)
        if (entries := _entries_for(b, a)) is not None:
            return linear(a, entries.transposed(), None)
    has_tensor = isinstance(a, Tensor) or isinstance(b, Tensor)
    are_both_own = isinstance(a, Own) and isinstance(b, Own)
    if (has_tensor and not isinstance(a, np.ndarray)) or are_both_own:
        return _by_torch(a, b)
    return _checked(_to_numpy(a)) @ _checked(_to_numpy(b))


def transposed(matrix: Own) -> Own:
    return matrix.transposed() if isinstance(matrix, Entries) else transposes.transposed(matrix)


def entries_of(matrix: Own) -> Entries:
    return matrix if isinstance(matrix, Entries) else matrix.entries()


def _checked(operand: Any) -> Any:
    if raw.is_sparse(operand):
        check_indices(operand)
    return operand


def _by_torch(a: Any, b: Any) -> Tensor:
    a, b = _to_torch(a), _to_torch(b)
    if raw.is_sparse(a) and raw.is_sparse(b) and a.layout != b.layout:
        a, b = a.to_sparse_coo(), b.to_sparse_coo()
    return a @ b


def _to_torch(operand: Any) -> Tensor:
    if isinstance(operand, Own):
        return entries_of(operand).to_sparse()
    if isinstance(_checked(operand), Tensor):
        return operand
    coo = operand.tocoo()
    indices, values = as_tensor(np.stack(coo.coords)), as_tensor(coo.data)
    return torch.sparse_coo_tensor(indices, values, coo.shape, check_invariants=False)


def _to_numpy(operand: Any) -> Any:
    """An ndarray, or a scipy sparse array."""
    if isinstance(operand, Own):
        return raw.to_scipy(entries_of(operand))
    if not isinstance(operand, Tensor):
        return operand
    if not raw.is_sparse(operand):
        return operand.detach().clone().numpy(force=True)
    if operand.ndim == 2 and operand.dtype in FLOATS:
        return raw.to_scipy(raw.entries_of(_checked(operand).detach()))
    coo = _checked(operand).detach().to_sparse_coo().coalesce()
    coordinates = tuple(coo.indices().numpy(force=True))
    return scipy.sparse.coo_array((coo.values().numpy(force=True), coordinates), tuple(coo.shape))
