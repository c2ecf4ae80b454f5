"""Products of one x with several planned weights, for inference."""

import itertools
from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from ..backends.cpu.numba_base import NumbaBackend
from ..backends.registry import BACKENDS
from ..backends.source import runtime
from ..kernels.cpu.frame import joined, product
from . import dispatch
from .linear import LINEAR
from .operands import Bias
from .planned import PlannedWeight

Joined = Callable[[Tensor, Sequence[Bias], Tensor], None]
"""`(x, biases, y)`: fills a vector y with each result in turn. All are contiguous, and checked."""

_side_streams: dict[tuple[torch.device, int], torch.cuda.Stream] = {}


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

    def in_turn(x: Tensor, biases: Sequence[Bias], y: Tensor) -> None:
        for planned, bias, start, end in zip(weights, biases, ends, ends[1:], strict=False):
            y[start:end] = dispatch.multiply(LINEAR, x, planned, bias).view(-1)

    def alone(x: Tensor, biases: Sequence[Bias], y: Tensor) -> None:
        bias = 0 if biases[0] is None else biases[0].data_ptr()
        launch(x.data_ptr(), y.data_ptr(), bias, in_place[0])

    def together(x: Tensor, biases: Sequence[Bias], y: Tensor) -> None:
        launch(x.data_ptr(), y.data_ptr(), [0 if b is None else b.data_ptr() for b in biases])

    if len(jobs) < len(weights):
        return in_turn
    if len(jobs) == 1:
        launch = product.bind(runtime(), jobs[0])
        return alone
    starts = [start * weights[0].dtype.itemsize for start in ends[:-1]]
    launch = joined.bind(runtime(), jobs, starts, in_place)
    return together


def side_by_side(
    x: Tensor, weights: Sequence[PlannedWeight], biases: Sequence[Bias]
) -> list[Tensor]:
    """On a GPU, each product's own result."""
    return [dispatch.multiply(LINEAR, x, *pair) for pair in zip(weights, biases, strict=True)]
