"""From a weight to its problem, its prices and its layouts, on this machine."""

import contextlib
import dataclasses

from ..backends.contract import Problem
from ..backends.convolution import operation_for
from ..backends.source import Source
from ..errors import KernelError
from ..options import Options
from ..weights.matrix import Matrix, dtype_name
from ..weights.spread import spread_of
from ..weights.structure import survey
from . import planner, store
from .estimator import Estimator
from .measuring import measured
from .planner import Selection
from .prices import with_stock_of
from .probes import first_use


def choose_layouts(
    source: Source, options: Options, problem: Problem | None = None
) -> tuple[Estimator, Selection]:
    """Choose a weight's layouts. `explain` calls this too, so it describes what `prepare` does."""
    problem = problem or problem_of(source.matrix, options.working_set)
    if options.frozen:
        problem = dataclasses.replace(problem, is_frozen=True)
    if source.may_time:
        first_use.probe_for(problem, options)
    estimator = estimator_for(problem)
    if options.measure and source.may_time:
        with contextlib.suppress(KernelError):  # predictions stand in; a call would then warn
            estimator = measured(source, estimator, options)
    return estimator, planner.select(estimator, options)


def problem_of(matrix: Matrix, working_set: int | None = None) -> Problem:
    """Analyse a weight, as a problem on this machine."""
    format = matrix.format  # which refuses a dtype before any time is spent on it
    problem = Problem.here(survey(matrix), matrix.dtype, matrix.device, working_set or 0, format)
    is_matrix = matrix.layout != "strided" and not format.is_quantized
    spread, operation = spread_of(matrix), operation_for(matrix.filter)
    return dataclasses.replace(problem, spread=spread, is_matrix=is_matrix, operation=operation)


def estimator_for(problem: Problem) -> Estimator:
    """An estimator with the prices that are in force."""
    pricing = store.current_pricing(problem.hardware, problem.format.name, problem.threads)
    if problem.format.is_quantized:
        floats = store.current_pricing(problem.hardware, dtype_name(problem.dtype), problem.threads)
        pricing = with_stock_of(pricing, floats)
    return Estimator(problem, pricing)
