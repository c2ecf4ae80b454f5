"""Predict once for weights that are nearly alike, as a model's layers are.

Times are predicted for a weight whose facts are rounded by far less than a prediction's error. That
depends on the weight alone, so its plan is the same whichever others were planned before it.
"""

import dataclasses
import functools
import math

from ..backends.contract import Backend, Problem
from ..weights.spread import Spread
from .estimator import Estimate, Estimator
from .prices import Pricing

STEP = 0.02  # of the non-zeros, of their padding, and of the empty rows and columns
IMBALANCE_STEP = 0.1


def times(estimator: Estimator, backend: Backend, rows: tuple[int, ...]) -> list[Estimate]:
    """A backend's time at each row count, in each operation that the weight is planned for."""
    if estimator.known or estimator.problem.is_matrix:
        return [each(backend, count) for each in estimator.uses for count in rows]
    return list(_remembered(_rounded(estimator.problem), estimator.pricing, backend, rows))


@functools.lru_cache(1024)
def _remembered(
    problem: Problem, pricing: Pricing, backend: Backend, rows: tuple[int, ...]
) -> tuple[Estimate, ...]:
    estimator = Estimator(problem, pricing)
    return tuple(estimator(backend, count) for count in rows)


@functools.lru_cache(8)
def _rounded(problem: Problem) -> Problem:
    structure, (n_out, n_in) = problem.structure, problem.structure.shape
    if structure.nnz == 0:
        return problem
    nnz = max(round(problem.weights * _in_ratios(structure.density, STEP)), 1)
    structure = dataclasses.replace(
        structure,
        nnz=nnz,
        empty_rows=_in_shares(structure.empty_rows, n_out),
        empty_columns=_in_shares(structure.empty_columns, n_in),
        row_imbalance=_in_ratios(structure.row_imbalance, IMBALANCE_STEP),
    )
    padding = round(problem.spread.padding / problem.structure.nnz / STEP) * STEP * nnz
    return dataclasses.replace(problem, structure=structure, spread=Spread(round(padding)))


def _in_ratios(value: float, step: float) -> float:
    return math.exp(round(math.log(value) / step) * step)


def _in_shares(count: int, whole: int) -> int:
    """The count, rounded down to a whole number of steps."""
    return int(int(count / whole / STEP) * STEP * whole)
