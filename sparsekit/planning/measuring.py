"""Time backends on a real weight."""

import dataclasses
import functools
import itertools
import math
import statistics
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import torch

from ..backends.contract import Backend, Operation, Problem, Stored, is_beyond_layers
from ..backends.cuda.triton_base import Unpacking
from ..backends.matmul import MATMUL
from ..backends.registry import BACKENDS, DENSE, TORCH_CSR
from ..backends.source import Source
from ..errors import InvalidValueError
from ..host import gpu_timing, machine
from ..host.modes import unwatched
from ..host.timing import Cold, Timer, Timing
from ..options import Options
from .estimator import Estimate, Estimator
from .planner import allowance, candidates
from .prices import UNKNOWN

CLOSE = 1.6  # predictions this near the best, or a few of their errors, might really be the best
LARGEST_EVICTION = 512 << 20
LARGEST_PRIMED = 32 << 20  # bytes of dense weight: beyond this, cold code adds nothing to speak of
MOST_COPIES = 256  # a weight that needs more is so small that reading it hardly counts
LARGEST_CONTROL = 1 << 30  # bytes of dense weight that may be made only to compare with


def operands(problem: Problem, rows: int) -> tuple[torch.Tensor, torch.Tensor]:
    """A random x and bias for the problem's operation. torch's global generator is left alone."""
    place = problem.device if problem.gpu else torch.device("cpu")
    generator = torch.Generator(place).manual_seed(rows)
    x, bias = (
        torch.rand(sizes, generator=generator, device=place)
        for sizes in [problem.operation.example(problem, rows)[1], problem.structure.shape[:1]]
    )
    order = problem.filter.memory_format if problem.filter else torch.contiguous_format
    x = (x - 0.5).to(problem.device, problem.dtype, copy=True, memory_format=order)
    return x, bias.to(problem.device, problem.dtype)


def eviction(problem: Problem) -> Callable[[], object] | None:
    """A call that clears the caches as the rest of a model would; None if that would not."""
    caches = problem.cpu.caches
    others = min(problem.working_set - problem.dense_bytes, 3 * caches.l3, LARGEST_EVICTION)
    if others < caches.l2 * problem.threads or problem.hardware != "cpu":
        return None
    read = torch.ones(others // 4, dtype=torch.float32, device="cpu").sum
    return lambda: (read(), read())  # after one pass, Zen 5's L3 still has some of the weight


def copies(problem: Problem, backend: Backend) -> int:
    """How many copies of a weight to take in turn, so that a GPU reads each from memory."""
    if problem.gpu is None:
        return 1
    return min(1 + 2 * problem.gpu.l2 // max(backend.layout.nbytes(problem), 1), MOST_COPIES)


def with_copies(stored: Stored, backend: Backend, problem: Problem) -> list[Stored]:
    """A packed weight, and as many copies of it as `copies` asks for."""
    if (count := copies(problem, backend)) == 1:
        return [stored]
    clones = ([each.clone() for each in stored.tensors] for _ in range(count - 1))
    return [stored, *(backend.layout.assembled(each, stored.metadata, problem) for each in clones)]


def in_turn(calls: Sequence[Callable[[], object]]) -> Callable[[], object]:
    turns = itertools.cycle(calls)
    return calls[0] if len(calls) == 1 else lambda: next(turns)()


def has_room(shape: tuple[int, ...], rows: int, for_each_weight: int = 64) -> bool:
    """Whether a case can be timed, by default with every layout held beside a float64 copy."""
    return _needed(shape, rows, for_each_weight) <= (machine.memory_bytes() or math.inf)


def check_room(shape: tuple[int, ...], rows: int, for_each_weight: int = 64) -> None:
    if not has_room(shape, rows, for_each_weight):
        needed, available = _needed(shape, rows, for_each_weight), machine.memory_bytes() or 0
        beside = " beside dense" if for_each_weight else ""
        raise InvalidValueError(
            f"timing {shape[0]}x{shape[1]} at {rows:,} rows{beside} "
            f"takes about {needed / 1e9:,.0f} GB, and this machine has {available / 1e9:.0f}; "
            "try a smaller case"
        )


def _needed(shape: tuple[int, ...], rows: int, for_each_weight: int) -> int:
    return for_each_weight * math.prod(shape) + 48 * rows * sum(shape)


class Contest:
    """One weight in each layout that is asked for, ready to be timed."""

    def __init__(self, source: Source, problem: Problem, rows: tuple[int, ...]) -> None:
        self.source, self.problem, self.rows = source, problem, rows
        self._stored: dict[object, list[Stored]] = {}
        self.evict = eviction(problem)

    def stored(self, backend: Backend, shared: bool = False) -> list[Stored]:
        # From a cold cache, each needs a copy of its own, or one would warm it for the next.
        key = backend.layout if shared or self.evict is None else backend
        if key not in self._stored:
            first = backend.layout.pack(self.source, self.problem, self.rows)
            self._stored[key] = with_copies(first, backend, self.problem)
        return self._stored[key]

    def calls(
        self, backends: Iterable[Backend], rows: int, shared: bool = False
    ) -> dict[str, Callable[[], object]]:
        return {name: in_turn(own) for name, own in self._each(backends, rows, shared).items()}

    def on_the_device(
        self, backends: Iterable[Backend], rows: int, alone: bool = False
    ) -> dict[str, Timing]:
        """A GPU's times in a CUDA graph. If `alone`, unpacking is timed without its product."""
        with unwatched():
            calls = self._each(backends, rows, alone=alone)
            return gpu_timing.on_the_device(calls, self.problem.device)

    def on_the_host(
        self, backends: Iterable[Backend], rows: int, alone: bool = False
    ) -> dict[str, Timing]:
        """Likewise, the times that it takes to queue them."""
        with unwatched():
            calls = self._each(backends, rows, alone=alone)
            return gpu_timing.on_the_host(calls, self.problem.device)

    def _each(
        self, backends: Iterable[Backend], rows: int, shared: bool = False, alone: bool = False
    ) -> dict[str, list[Callable[[], object]]]:
        """Each backend's call, on each copy of the weight."""
        problem, (x, bias) = self.problem, operands(self.problem, rows)
        shape = problem.operation.example(problem, rows)[0]
        # The large models that gain on a GPU have no biases.
        has_bias = not (problem.gpu or problem.operation is MATMUL)

        def call(backend: Backend, stored: Any) -> Callable[[], object]:
            if alone and isinstance(backend, Unpacking):
                return backend.layout.unpacker(stored)
            run = problem.bind(backend, stored, shape)
            return functools.partial(run, x, bias if has_bias else None)

        return {b.name: [call(b, s) for s in self.stored(b, shared)] for b in backends}

    def cold(self, names: Iterable[str], rows: int) -> Cold | None:
        if self.evict is None:
            return None
        is_small = self.problem.dense_bytes <= LARGEST_PRIMED
        backends = [BACKENDS[name] for name in names if name in BACKENDS and is_small]
        return Cold(self.evict, self.calls(backends, rows, shared=True))

    def race(
        self, calls: Mapping[str, Callable[[], object]], rows: int, timer: Timer
    ) -> dict[str, Timing]:
        with torch.no_grad(), torch.autocast(self.problem.device.type, enabled=False):
            return timer.on(self.problem.device).race(calls, self.cold(calls, rows))


def measured(source: Source, estimator: Estimator, options: Options) -> Estimator:
    """The estimator, with timings in place of the predictions that are close to the best."""
    problem = estimator.problem
    able = candidates(problem, options.backend)
    if options.backend is None:
        able = [each for each in able if each.layout.nbytes(problem) <= allowance(problem, options)]
        if is_beyond_layers(problem):
            able = [each for each in able if each.layout.skips_zeros]
    if len(able) < 2 or problem.weights == 0:
        return estimator
    check_room(problem.structure.shape, max(options.rows), for_each_weight=0)
    known: dict[tuple[str, Operation, int], Estimate] = {}
    for each in estimator.uses:
        known |= _timings(source, each, able, options)
    return dataclasses.replace(estimator, known=known)


def _timings(
    source: Source, estimator: Estimator, able: list[Backend], options: Options
) -> dict[tuple[str, Operation, int], Estimate]:
    problem = estimator.problem
    contest, known = Contest(source, problem, options.rows), {}
    for rows in options.rows:
        predicted = {each: estimator(each, rows) for each in dict.fromkeys([*able, DENSE])}
        sure = [predicted[each].seconds for each in able if predicted[each].basis != UNKNOWN]
        best = min(sure, default=0)
        close = [
            b
            for b in able
            if predicted[b].basis == UNKNOWN
            or predicted[b].seconds <= best * max(CLOSE, 1 + 4 * predicted[b].error)
        ]
        if DENSE not in close and problem.dense_bytes <= LARGEST_CONTROL and not problem.is_matrix:
            close.append(DENSE)
        if TORCH_CSR in able and TORCH_CSR not in close and problem.operation is MATMUL:
            close.append(TORCH_CSR)
        if problem.is_in_graph:
            timings = contest.on_the_device(close, rows)
        else:
            timings = contest.race(contest.calls(close, rows), rows, Timer(rounds=9, slot=0.003))
        priced = [b for b in close if predicted[b].basis != UNKNOWN]
        scale = statistics.median(
            [timings[b.name].seconds / predicted[b].seconds for b in priced] or [1.0]
        )
        fastest = min(timing.seconds for timing in timings.values())
        for each, guess in predicted.items():
            if timing := timings.get(each.name):
                known[each.name, problem.operation, rows] = Estimate(
                    timing.seconds, timing.spread, "measured"
                )
            else:  # put on the timings' scale, and never ahead of them
                known[each.name, problem.operation, rows] = guess._replace(
                    seconds=max(guess.seconds * scale, fastest * CLOSE)
                )
    return known
