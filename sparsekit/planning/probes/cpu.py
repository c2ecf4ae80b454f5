"""Time the libraries, a thread launch and a kernel of each family, in under a second."""

import dataclasses
import functools
import statistics
import time
from collections.abc import Callable, Mapping
from typing import NamedTuple

import numpy as np
import torch

from ...backends.contract import Problem
from ...backends.registry import BACKENDS, CPU
from ...backends.source import Source, runtime
from ...host.timing import Timer
from ...kernels.cpu.dense import zeros
from ...kernels.cpu.jit import compiler
from ...kernels.cpu.jit.compiler import working_clock
from ...kernels.cpu.jit.job import words
from ...weights import synthetic
from ...weights.formats import Format
from ...weights.formats.quantized import in_format
from ...weights.spread import spread_of
from ...weights.structure import survey
from ..measuring import Contest
from .rescaling import Reading, Readings

SECONDS = 0.9  # for one format, compiling aside
SHAPE, ROWS = (1024, 576), (1, 4, 16, 48, 192)
MOST_TALLER = 4
TINY_SHAPE, TINY_ROWS = (32, 64), 2
TIMER = Timer(rounds=5, slot=0.0002, retries=0)
SLOWEST_CALL = 0.016  # seconds: a backend that may take longer is not given more rows
LAYER_CALL = 2.5e-6  # seconds that a layer adds to its backend's time, as measured on Zen 5
# A thread that has just been made may share the caller's core for a while, and each launch then
# takes a whole time slice. So may any thread of a busy machine.
SLOWEST_LAUNCH, PATIENCE = 5e-4, 0.3  # seconds
# The share of the races' time for which this thread must have been running. On two cores it was 1
# when they were free, 0.8 if threads slept between calls, and at most 0.7 beside a busy process.
LEAST_RUNNING = 0.75


class Entrant(NamedTuple):
    name: str
    sparsity: float
    rows: tuple[int, ...]
    kin: tuple[str, ...] = ()  # how the names start of the backends that it stands for
    pattern: str = "unstructured"

    def can_run(self, contest: Callable[..., Contest]) -> bool:
        problem = contest(TINY_SHAPE, self.sparsity, self.pattern).problem
        return BACKENDS[self.name].refusal(problem) is None


LIBRARIES = [
    Entrant("dense", 0.6, ROWS),
    Entrant("dense_packed", 0.6, ROWS),
    Entrant("torch_csr", 0.95, (1, 16, 192)),
]
KERNELS = [
    Entrant("dense_simd", 0.6, (1, 16, 48)),
    Entrant("numba_bitmask_gemv", 0.6, (1, 4)),
    Entrant("numba_bitmask_gemm", 0.6, (48, 192), ("numba_lists_tiled", "numba_2_4_tiled")),
    Entrant("numba_lists_gemv_128", 0.9, (1, 4), ("numba_lists_gemv",)),
    Entrant("numba_lists_gemm_128", 0.9, (16, 48, 192), ("numba_lists_gemm", "numba_lists_block")),
    Entrant("numba_2_4_gemm", 0.5, (48, 192), ("numba_2_4_gemv",), "2:4"),
    Entrant("numba_int8_dense", 0.6, (1, 16, 192)),
    Entrant("numba_int8_bitmask", 0.6, (1, 4, 48)),
    Entrant("numba_int8_windows", 0.9, (1, 16, 192), ("numba_int8_wide",)),
]


class Inconclusive(Exception):
    """The machine was too busy, or too slow, for a probe to tell anything."""


def readings(format: Format, is_2_4: bool = False) -> Readings:
    """Time a format's backends. Those for 2:4 weights are worth compiling only for such a one."""
    stopwatch = _Stopwatch()
    launch = _launch_seconds()
    contest = functools.cache(functools.partial(_contest, format))
    libraries = [] if format.is_quantized else LIBRARIES
    kernels = [each for each in KERNELS if is_2_4 or each.pattern != "2:4"]
    entrants = [each for each in libraries + kernels if each.can_run(contest)]
    found: dict[str, list[Reading]] = {each.name: [] for each in entrants}
    # Many threads need a taller weight, or starting them is all that would be timed.
    taller = SHAPE[0] * min(max(torch.get_num_threads() // 4, 1), MOST_TALLER), SHAPE[1]
    for shape, rows in [(TINY_SHAPE, TINY_ROWS), *((taller, count) for count in ROWS)]:
        calls: dict[str, Callable[[], object]] = {}
        work = {}
        for each in entrants:
            if shape == TINY_SHAPE or (rows in each.rows and not _is_slow(found[each.name], rows)):
                stopwatch.now()
                own, backend = contest(shape, each.sparsity, each.pattern), BACKENDS[each.name]
                calls |= own.calls([backend], rows)
                work[each.name] = backend.work(own.problem, rows)
        for name, seconds in stopwatch.race(calls).items():
            found[name].append(Reading(rows, work[name], seconds + LAYER_CALL))
    stopwatch.check_quiet()
    return Readings(
        libraries={each.name: found[each.name] for each in entrants if each in libraries},
        kernels={each.name: found[each.name] for each in entrants if each in KERNELS},
        kin={name: each.name for each in KERNELS for name in BACKENDS if name.startswith(each.kin)},
        launch=launch,
        is_team_shared=runtime().threads.kind == "OpenMP",
    )


class _Stopwatch:
    """Runs races until a deadline, and notes how much of their time this thread had a core."""

    def __init__(self) -> None:
        self._deadline = working_clock() + SECONDS
        self._passed = self._running = 0.0

    def now(self) -> float:
        if (now := working_clock()) > self._deadline:
            raise Inconclusive
        return now

    def race(self, calls: Mapping[str, Callable[[], object]]) -> dict[str, float]:
        if not calls:
            return {}
        start, running = self.now(), time.thread_time()
        timings = dataclasses.replace(TIMER, clock=self.now).race(calls)
        self._passed += self.now() - start
        self._running += time.thread_time() - running
        return {name: timing.seconds for name, timing in timings.items()}

    def check_quiet(self) -> None:
        if self._running < LEAST_RUNNING * self._passed:
            raise Inconclusive


def _is_slow(earlier: list[Reading], rows: int) -> bool:
    """Whether a call at this many rows may take too long, to judge by one at fewer."""
    return len(earlier) > 1 and earlier[-1].seconds * rows / earlier[-1].rows > SLOWEST_CALL


def _contest(format: Format, shape: tuple[int, int], sparsity: float, pattern: str) -> Contest:
    matrix = in_format(synthetic.pruned(shape, sparsity, pattern), format)
    problem = Problem.here(survey(matrix), matrix.dtype, CPU, format=format)
    problem = dataclasses.replace(problem, spread=spread_of(matrix))
    return Contest(Source(matrix, may_time=False), problem, ROWS)


def _launch_seconds() -> float | None:
    """What it adds to a kernel's time to run it on all the threads; None if there is only one."""
    team = torch.get_num_threads()
    if team == 1:
        return None
    kernel = compiler.load(zeros.count_runs, runtime().target, np.dtype(np.uint32))
    nothing = words(*zeros.Flat(size=0, values=0, other=0))

    def seconds(parts: int) -> float:
        launch, times = runtime().threads.launcher(kernel, b"", parts, team), []
        for _ in range(9):
            start = time.perf_counter()
            launch(nothing)
            times.append(time.perf_counter() - start)
        return statistics.median(times)

    end = time.perf_counter() + PATIENCE
    while (together := seconds(team)) > SLOWEST_LAUNCH:
        if time.perf_counter() > end:
            raise Inconclusive
    return max(together - seconds(1), 0.0)
