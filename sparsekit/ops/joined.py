"""Products of one x with several planned weights, for inference."""

import functools
import itertools
import math
from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from ..backends.cpu.numba_base import NumbaBackend
from ..backends.cuda.fragments import Fragments
from ..backends.cuda.gaps import Gaps
from ..backends.registry import BACKENDS
from ..backends.source import runtime
from ..host import devices
from ..kernels.cpu.frame import joined
from . import dispatch
from .linear import LINEAR
from .operands import Bias
from .planned import PlannedWeight

MOST_BRANCHES = 3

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
    """Each product's own result. In a CUDA graph, those on our kernels become parallel branches.

    A small product cannot fill a GPU, and each launch in a chain waits for the last one to drain.
    """
    calls = [
        functools.partial(dispatch.multiply, LINEAR, x, *pair)
        for pair in zip(weights, biases, strict=True)
    ]
    if not devices.is_capturing(x.device):
        return [call() for call in calls]
    rows, main = math.prod(x.shape[:-1]), torch.cuda.current_stream(x.device)
    results, branches = {}, []
    for number in range(1, len(weights)):
        # cuBLAS would take a workspace for each stream.
        if isinstance(BACKENDS[weights[number].plan(rows).backend], Gaps | Fragments):
            branches.append(stream := _stream(x.device, number % MOST_BRANCHES))
            stream.wait_stream(main)
            with torch.cuda.stream(stream):
                results[number] = calls[number]()
    results |= {number: call() for number, call in enumerate(calls) if number not in results}
    for stream in branches:
        main.wait_stream(stream)
    return [results[number] for number in range(len(calls))]


@functools.cache
def _stream(device: torch.device, _number: int) -> torch.cuda.Stream:
    return torch.cuda.Stream(device)
