"""The sparsity at which sparse backends overtake dense, according to the cost model."""

import dataclasses
import functools
import math
from collections.abc import Sequence

from ..backends import registry
from ..backends.contract import Backend, Problem
from ..backends.registry import BACKENDS, DENSE
from ..options import Options
from ..planning import choice, planner
from ..planning.analysis import estimator_for
from ..planning.estimator import Estimator
from ..planning.prices import UNKNOWN, Pricing
from ..weights.formats import FORMATS, INT8, quantized
from ..weights.matrix import format_of, operand_dtype
from ..weights.structure import imagined

SPARSITIES = (*(percent / 100 for percent in range(100)), 0.995, 0.999)
DENSE_BACKENDS = [backend for backend in BACKENDS.values() if backend.layout.is_dense]
SPARSE_BACKENDS = [backend for backend in BACKENDS.values() if not backend.layout.is_dense]


def imagine(
    problem: Problem, pricing: Pricing, sparsity: float, pattern: str = "unstructured"
) -> Estimator:
    """The same problem, pruned otherwise: "unstructured", "block" (4×4) or "2:4"."""
    block = (4, 4) if pattern == "block" else None
    structure = imagined(problem.structure.shape, sparsity, pattern == "2:4", block)
    return Estimator(dataclasses.replace(problem, structure=structure), pricing)


def as_planned(estimator: Estimator, rows: tuple[int, ...]) -> list[float]:
    """The seconds at each row count, on the layouts that default options would hold for them."""
    options = Options(tuple(sorted(set(rows))))
    selection = planner.select(estimator, options)
    return [choice.plan(estimator, selection, options, count).seconds for count in rows]


def fastest(
    estimator: Estimator, backends: Sequence[Backend], rows: int
) -> tuple[float, str] | None:
    problem = estimator.problem
    # Prices come first, since on a GPU a library answers `refusal` by running a trial.
    priced = [b for b in backends if not problem.gpu or estimator.knows(b, rows)]
    times = {b.name: estimator(b, rows) for b in priced if b.refusal(problem) is None}
    return min(((t.seconds, name) for name, t in times.items() if t.basis != UNKNOWN), default=None)


def best_dense(estimator: Estimator, rows: int) -> float:
    """The seconds of its format's fastest dense backend, or of a 16-bit weight's float32 copy."""
    estimator = estimator if estimator.problem.gpu else estimator.frozen(False)  # for oneDNN's sake
    estimators = [estimator]
    widened, wider = (
        estimator.pricing.widened,
        FORMATS.get(estimator.problem.format.widens_to or ""),
    )
    if widened and wider:
        problem = dataclasses.replace(estimator.problem, format=wider, dtype=operand_dtype(wider))
        estimators.append(Estimator(problem, widened))
    found = [best[0] for each in estimators if (best := fastest(each, DENSE_BACKENDS, rows))]
    return min(found, default=estimator(DENSE, rows).seconds)  # measured, on an uncalibrated GPU


def best_float(estimator: Estimator, rows: int) -> float:
    """The seconds of the fastest dense backend that does not round, whatever the format."""
    problem = estimator.problem
    if not problem.format.is_quantized:
        return best_dense(estimator, rows)
    floats = estimator_for(dataclasses.replace(problem, format=format_of(problem.dtype)))
    return min(best_dense(floats, rows), estimator(DENSE, rows).seconds)


def dense_int8(estimator: Estimator, rows: int) -> float | None:
    """The seconds that it would take in int8 with no use of its zeros; None if it cannot."""
    problem = estimator.problem
    if quantized.refusal(problem.dtype, problem.device):
        return None
    if problem.format is not INT8:
        estimator = estimator_for(dataclasses.replace(problem, format=INT8))
    best = fastest(estimator, registry.dense_int8(problem), rows)
    return best[0] if best else None


def over(seconds: float | None, own: float) -> float | None:
    """The speed-up over an alternative, if there is one."""
    return None if seconds is None else seconds / own


def unpruned(estimator: Estimator, rows: int) -> float:
    """The seconds of the best kernel, ours included, if the weight had no zeros.

    What is gained beyond that is due to sparsity.
    """
    full = imagine(estimator.problem, estimator.pricing, 0).problem
    return min(best_dense(estimator, rows), _ours_on(full, estimator.pricing, rows))


@functools.lru_cache(256)  # a model has many layers, and few shapes
def _ours_on(problem: Problem, pricing: Pricing, rows: int) -> float:
    best = fastest(Estimator(problem, pricing), SPARSE_BACKENDS, rows)
    return best[0] if best else math.inf


def gain(estimator: Estimator, backends: Sequence[Backend], rows: int) -> float | None:
    """The speed-up of the best of `backends` over the best dense."""
    best = fastest(estimator, backends, rows)
    return best_dense(estimator, rows) / best[0] if best else None


def break_even(
    problem: Problem,
    pricing: Pricing,
    rows: int,
    backends: Sequence[Backend] = SPARSE_BACKENDS,
    pattern: str = "unstructured",
    margin: float | None = None,
) -> float | None:
    """The least sparsity from which one of `backends` beats the best dense; None if none does.

    At 0, it is simply a better kernel than this machine's dense ones. With a `margin`, it must
    instead beat by that factor every kernel on the weight with no zeros.
    """
    full = imagine(problem, pricing, 0)
    goal = best_dense(full, rows) if margin is None else unpruned(full, rows) / margin
    low, high = 0, len(SPARSITIES)
    while low < high:
        middle = (low + high) // 2
        best = fastest(imagine(problem, pricing, SPARSITIES[middle], pattern), backends, rows)
        if best and best[0] < goal:
            high = middle
        else:
            low = middle + 1
    return SPARSITIES[low] if low < len(SPARSITIES) else None
