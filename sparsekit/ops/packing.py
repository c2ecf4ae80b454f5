"""Make a planned weight: round it if that is asked for, choose its layouts, and pack it."""

import dataclasses

import torch

from ..backends.contract import Problem
from ..backends.convolution import operation_for
from ..backends.source import Source
from ..errors import warn
from ..options import Options
from ..planning import planner
from ..planning.analysis import choose_layouts, estimator_for
from ..weights.filters import Filter, InPlaceFilters
from ..weights.formats.quantized import unless_erasing
from ..weights.matrix import InPlaceMatrix, Matrix
from ..weights.memory import is_row_major
from ..weights.structure import imagined
from .planned import PlannedWeight

SIZE_ERROR, PADDING = 1.1, 64 << 10  # a factor, and bytes: what a predicted size is good for


def unanalysed(
    tensor: torch.Tensor, options: Options, filter: Filter | None = None
) -> PlannedWeight:
    """A dense plan on the tensor's own memory. Nothing is copied, so it sees later writes."""
    matrix = InPlaceFilters(tensor, filter) if filter else InPlaceMatrix(tensor)
    structure, working_set = imagined(matrix.shape, 0.0), options.working_set or 0
    problem = Problem.here(structure, matrix.dtype, matrix.device, working_set)
    estimator = estimator_for(dataclasses.replace(problem, operation=operation_for(filter)))
    selection = planner.select_in_place(estimator, options, is_row_major(tensor))
    planned = PlannedWeight(Source(matrix), estimator, selection, options)
    planned.is_in_place = True
    return planned


def pack(matrix: Matrix, options: Options, may_time: bool = True) -> PlannedWeight:
    """Plan and pack a weight, with a warning if it cannot be held within the budget."""
    matrix, options = rounded_or_warn(matrix, options)
    source = Source(matrix, may_time)
    estimator, selection = choose_layouts(source, options)
    planned = PlannedWeight(source, estimator, selection, options)
    dense_bytes, budget = max(estimator.problem.dense_bytes, 1), options.memory_budget
    expected = max(budget * dense_bytes, selection.nbytes) * SIZE_ERROR + PADDING
    if selection.over_budget and selection.nbytes > budget * dense_bytes:
        warn(
            f"no layout fits memory_budget={budget:g}, so this weight holds the smallest, at "
            f"{selection.nbytes / dense_bytes:.2f} of its dense size. Raise the budget, or prune "
            "further."
        )
    elif planned.nbytes > expected and not (options.backend or planned.selection.is_fallback):
        share = planned.nbytes / dense_bytes
        warn(
            f"this weight holds {share:.2g} of its dense size, past memory_budget={budget:g}: its "
            "non-zeros lie so unevenly that they needed more padding than was predicted. "
            f"backend='{'torch' if estimator.problem.gpu else 'numba'}_csr' needs none."
        )
    return planned


def rounded(matrix: Matrix, options: Options) -> tuple[Matrix, Options, str | None]:
    """The matrix under the option `quantize`, and the options that it is to be planned with.

    If rounding would erase something, both are for floats, and the third result says why.
    """
    matrix, erased = unless_erasing(matrix, options.quantize)
    return matrix, options.in_floats() if erased else options, erased


def rounded_or_warn(matrix: Matrix, options: Options) -> tuple[Matrix, Options]:
    matrix, options, erased = rounded(matrix, options)
    if erased:
        warn(f"a weight runs in floats, since {erased}.")
    return matrix, options
