"""`F.linear` with a weight that was not prepared. Nothing is kept from one call to the next."""

import math

import torch
import torch.nn.functional as F
from torch import Tensor

from ..backends.contract import Backend
from ..backends.registry import DENSE
from ..backends.source import Source
from ..host import torch_private
from ..host.modes import is_recorded, is_watched, uncompiled, unwatched
from ..ops import dispatch, operands
from ..ops.linear import LINEAR
from ..ops.packing import unanalysed
from ..ops.planned import PlannedWeight
from ..ops.sparse import linear as with_entries
from ..ops.sparse import raw
from ..options import Options
from ..planning import planner
from ..planning.analysis import estimator_for, problem_of
from ..planning.cost_model import ANALYSIS, packing, packing_work, setup_work
from ..planning.estimator import Estimator
from ..planning.planner import Selection
from ..weights.matrix import DenseMatrix, InPlaceMatrix, Weight, as_matrix

GAMBLE = 0.05  # of the dense time: the most to spend on finding out whether a raw weight is sparse


@uncompiled
def linear(x: Tensor, weight: Weight, bias: Tensor | None) -> Tensor:
    operands.check_tensors(x, bias)
    is_kept = is_recorded(x)
    if raw.is_sparse(weight) and weight.ndim == 2:
        return with_entries.linear(x, raw.entries_of(weight, is_copied=is_kept), bias)
    if isinstance(weight, Tensor) and _needs_torch(x, weight, bias):
        return F.linear(x, weight.to_dense() if weight.is_mkldnn else weight, bias)
    rows = 1 if x.is_nested else math.prod(x.shape[:-1])
    with unwatched():
        matrix = as_matrix(weight)
        assert isinstance(matrix, DenseMatrix)
        planned = _pack_for_one_call(matrix, max(rows, 1), is_kept)
    return dispatch.apply(LINEAR, x, planned, bias)


def _needs_torch(x: Tensor, weight: Tensor, bias: Tensor | None) -> bool:
    """Whether only torch's own operation will do for a raw tensor."""
    if weight.ndim != 2:
        return False
    if type(weight) not in (Tensor, torch.nn.Parameter) or (weight.is_meta and x.is_meta):
        return True
    if is_recorded(weight):
        return True
    if weight.is_mkldnn:  # it is copied, and so needs no watching
        return not dispatch.takes(x, None, bias)
    # A backward pass reads the weight again, so autograd must be able to notice a write to it.
    if is_recorded(x, bias):
        return True
    return is_watched() or torch_private.is_forward_ad_active()


def _pack_for_one_call(matrix: DenseMatrix, rows: int, is_kept: bool) -> PlannedWeight:
    """The plan with the least time in all. One that `is_kept` for a backward pass is a copy."""
    options = Options(rows=(rows,))
    tensor = matrix.to_dense() if is_kept else matrix.tensor
    as_it_is = unanalysed(tensor, options)
    if not _is_worth_analysing(as_it_is.estimator, rows):
        return as_it_is
    matrix, in_place = InPlaceMatrix(tensor), as_it_is.selection.backends
    estimator = estimator_for(problem_of(matrix))
    selection = Selection.only(_cheapest(estimator, rows, in_place))
    return PlannedWeight(Source(matrix, may_time=False), estimator, selection, options)


def _is_worth_analysing(estimator: Estimator, rows: int) -> bool:
    if estimator.problem.hardware != "cpu":  # analysis would wait for the device
        return False
    analysis = estimator.pricing.models[ANALYSIS].seconds(setup_work(estimator.problem.weights))
    return analysis <= GAMBLE * estimator(DENSE, rows).seconds


def _cheapest(estimator: Estimator, rows: int, in_place: tuple[Backend, ...]) -> Backend:
    """The backend with the least time for packing and one product.

    `in_place` has those that can read the weight as it is.
    """
    problem, models = estimator.problem, estimator.pricing.models

    def seconds(backend: Backend) -> float:
        if backend.layout is DENSE.layout:
            return estimator(backend, rows).seconds if backend in in_place else math.inf
        model = models.get(packing(backend.layout.name))
        if model is None or not estimator.knows(backend, rows):
            return math.inf
        work = packing_work(problem, scans_all=True)
        return model.seconds(work) + estimator(backend, rows).seconds

    return min(planner.candidates(problem, None), key=seconds)
