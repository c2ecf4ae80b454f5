"""Products with a raw or a prepared weight."""

import math
from typing import Any

import numpy as np
import scipy.sparse
import torch
import torch.nn.functional as F
from torch import Tensor

from . import dispatch
from .backends.contract import Backend
from .backends.registry import BACKENDS, DENSE
from .backends.source import Source
from .errors import InvalidTypeError, OperandError
from .host import torch_private
from .host.modes import is_watched, uncompiled, unwatched
from .options import Options
from .packed import PackedWeight, planned_of
from .planned import PlannedWeight, estimator_for, problem_of, unanalysed
from .planning import planner
from .planning.cost_model import ANALYSIS, packing, packing_work, setup_work
from .planning.planner import Selection
from .weights.matrix import DenseMatrix, InPlaceMatrix, Matrix, Weight, as_matrix, as_tensor

GAMBLE = 0.05  # of the dense time: the most to spend on finding out whether a raw weight is sparse


def linear(x: Tensor, weight: Weight | PackedWeight, bias: Tensor | None = None) -> Tensor:
    """`F.linear`: x · weightᵀ + bias, for a weight of shape (out, in).

    Nothing is kept for a raw weight, so its analysis and packing count against the sparse
    backends. To use a weight more than once, `prepare` it.
    """
    if torch.compiler.is_compiling():
        return _uncompiled_linear(x, weight, bias)
    if isinstance(weight, PackedWeight):
        return dispatch.apply(x, planned_of(weight), bias)
    dispatch.check_tensors(x, bias)
    if isinstance(weight, Tensor) and _needs_torch(x, weight, bias):
        if weight.layout is not torch.strided:
            as_matrix(weight)  # torch's own conversion trusts the indices
            weight = weight.to_dense()
        return F.linear(x, weight, bias)
    rows = 1 if x.is_nested else math.prod(x.shape[:-1])
    is_kept = torch.is_grad_enabled() and x.requires_grad
    with unwatched():
        packed = _pack_for_one_call(as_matrix(weight), max(rows, 1), is_kept)
    return dispatch.apply(x, packed, bias)


_uncompiled_linear = uncompiled(linear)


def matmul(a: Weight | PackedWeight, b: Tensor | np.ndarray) -> Any:
    """`a @ b`, for a dense vector, matrix or stack of matrices b.

    Returns a tensor if b is one, and otherwise an ndarray. Raw NumPy and scipy operands are
    promoted to a common dtype, as they would be by `@`.
    """
    if isinstance(b, Tensor) and b.layout is torch.strided:
        return _matmul(a, b)
    if not isinstance(b, np.ndarray):
        kind = f"a {b.layout} tensor" if isinstance(b, Tensor) else f"of type {type(b).__name__}"
        raise InvalidTypeError(f"b is {kind}; pass a dense tensor or an ndarray")
    if isinstance(a, np.ndarray) or scipy.sparse.issparse(a):
        a, b = _promoted(a, b)
    elif isinstance(a, PackedWeight | Tensor):
        if a.dtype is torch.bfloat16:
            raise InvalidTypeError("a is bfloat16, which NumPy lacks; pass b as a bfloat16 tensor")
        own = torch.empty(0, dtype=a.dtype, device="cpu").numpy().dtype
        if not np.can_cast(b.dtype, own):
            raise OperandError(f"b is {b.dtype} and a is {own}; convert it with b.astype('{own}')")
        b = b.astype(own, copy=False)
    with torch.no_grad(), torch.autocast("cpu", enabled=False):
        return _matmul(a, as_tensor(b)).numpy()


def _promoted(a: Any, b: np.ndarray) -> tuple[Any, np.ndarray]:
    common = np.result_type(a.dtype, b.dtype)
    if a.dtype != common:
        if scipy.sparse.issparse(a):
            as_matrix(a)  # scipy's own conversion trusts the indices
        a = a.astype(common)
    return a, b.astype(common, copy=False)


def _matmul(a: Weight | PackedWeight, b: Tensor) -> Tensor:
    shape = tuple(getattr(a, "shape", ()))
    if len(shape) == 2 and (b.ndim == 0 or b.shape[-min(b.ndim, 2)] != shape[1]):
        raise OperandError(
            f"a has shape {shape}, and b {tuple(b.shape)}; b must have {shape[1]} rows"
        )
    return linear(b, a) if b.ndim < 2 else linear(b.mT, a).mT.contiguous()


def _needs_torch(x: Tensor, weight: Tensor, bias: Tensor | None) -> bool:
    """Whether only torch's own operation will do for a raw tensor."""
    if weight.ndim != 2:
        return False
    if type(weight) not in (Tensor, torch.nn.Parameter) or (weight.is_meta and x.is_meta):
        return True
    if torch.is_grad_enabled() and weight.requires_grad:
        return True
    if weight.layout is not torch.strided:  # a sparse one is copied, and so needs no watching
        return not dispatch.takes(x, None, bias)
    # A backward pass reads the weight again, so autograd must be able to notice a write to it.
    is_recorded = x.requires_grad or (bias is not None and bias.requires_grad)
    if torch.is_grad_enabled() and is_recorded:
        return True
    return is_watched() or torch_private.is_forward_ad_active()


def _pack_for_one_call(matrix: Matrix, rows: int, is_kept: bool) -> PlannedWeight:
    """The plan with the least time in all. One that `is_kept` for a backward pass is a copy."""
    options = Options(rows=(rows,))
    in_place: tuple[Backend, ...] = ()
    if isinstance(matrix, DenseMatrix):
        tensor = matrix.to_dense() if is_kept else matrix.tensor
        as_it_is = unanalysed(tensor, options)
        if not _is_worth_analysing(as_it_is.estimator, rows):
            return as_it_is
        matrix = InPlaceMatrix(tensor)
        in_place = as_it_is.selection.backends
    estimator = estimator_for(problem_of(matrix))
    selection = Selection.only(_cheapest(estimator, rows, in_place))
    return PlannedWeight(Source(matrix, may_time=False), estimator, selection, options)


def _is_worth_analysing(estimator: planner.Estimator, rows: int) -> bool:
    if estimator.problem.hardware != "cpu":  # analysis would wait for the device
        return False
    analysis = estimator.pricing.models[ANALYSIS].seconds(setup_work(estimator.problem.weights))
    return analysis <= GAMBLE * estimator(DENSE, rows).seconds


def _cheapest(estimator: planner.Estimator, rows: int, in_place: tuple[Backend, ...]) -> Backend:
    """The backend with the least time for packing and one product.

    `in_place` has those that can read the weight as it is, and is empty if that is sparse.
    """
    problem, models = estimator.problem, estimator.pricing.models
    if problem.hardware != "cpu":  # a sparse weight, which is not to be made dense
        return DENSE if BACKENDS["torch_csr"].refusal(problem) else BACKENDS["torch_csr"]

    def seconds(backend: Backend) -> float:
        if in_place and backend.layout is DENSE.layout:
            return estimator(backend, rows).seconds if backend in in_place else math.inf
        model = models.get(packing(backend.layout.name))
        if model is None or not estimator.knows(backend, rows):
            return math.inf
        work = packing_work(problem, bool(in_place) or backend.layout.is_dense)
        return model.seconds(work) + estimator(backend, rows).seconds

    return min(planner.candidates(problem, None), key=seconds)
