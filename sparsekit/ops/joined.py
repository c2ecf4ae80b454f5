"""Products of one x with several planned weights, for inference."""

import itertools
from collections.abc import Callable, Sequence

from torch import Tensor

from ..backends.cpu.numba_base import NumbaBackend
from ..backends.registry import BACKENDS
from ..backends.source import runtime
from ..kernels.cpu.frame import joined
from . import dispatch
from .linear import LINEAR
from .operands import Bias
from .planned import PlannedWeight

Joined = Callable[[Tensor, Sequence[Tensor], Tensor], None]
"""`(x, biases, y)`: fills a vector y with each result in turn.

All are contiguous, and have been checked. Each weight has a bias, or there are none.
"""


def bind(weights: Sequence[PlannedWeight], rows: int) -> Joined:
    """On a CPU, one launch does them all, if they run on our kernels."""
    ends = list(itertools.accumulate((rows * each.shape[0] for each in weights), initial=0))
    jobs, in_place = [], []
    for planned in weights:
        planned.load_kernels()
        backend = BACKENDS[planned.plan(rows).backend]
        if rows and all(planned.shape) and isinstance(backend, NumbaBackend):
            problem = planned.current_estimator().problem
            fields, address = backend.operands(planned.stored[backend.layout], problem, rows)
            jobs.append(backend.job(fields, problem, rows))
            in_place.append(address)

    def in_turn(x: Tensor, biases: Sequence[Tensor], y: Tensor) -> None:
        for number, planned in enumerate(weights):
            own = dispatch.multiply(LINEAR, x, planned, biases[number] if biases else None)
            y[ends[number] : ends[number + 1]] = own.view(-1)

    if len(jobs) < len(weights):
        return in_turn
    starts = [start * weights[0].dtype.itemsize for start in ends[:-1]]
    return joined.bind(runtime(), jobs, starts, in_place)


def side_by_side(
    x: Tensor, weights: Sequence[PlannedWeight], biases: Sequence[Bias]
) -> list[Tensor]:
    """On a GPU, each product's own result."""
    return [dispatch.multiply(LINEAR, x, *pair) for pair in zip(weights, biases, strict=True)]
