"""Time every backend on one case."""

import functools
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from typing import TypeVar

import torch

from ..backends.contract import Backend, Problem, Work
from ..backends.registry import DENSE
from ..backends.source import Source
from ..host.timing import Cold, Timer
from ..kernels.cpu.jit.compiler import working_clock
from ..nn.layers.classes import SparseLinear
from ..nn.tensor.weight import parameter
from ..ops.planned import PlannedWeight
from ..options import Options
from ..planning import planner
from ..planning.analysis import problem_of
from ..planning.cost_model import ANALYSIS, packing, packing_work, setup_work
from ..planning.estimator import Estimator
from ..planning.measuring import Contest, eviction
from ..planning.prices import MATRIX_FORMAT, MATRIX_MODELS, Pricing, price
from ..weights import synthetic
from ..weights.formats import Format
from ..weights.formats.quantized import in_format
from ..weights.matrix import DenseMatrix
from .cases import Case

T = TypeVar("T")

CONTROL = "control"
HOPELESS = 5  # times the best prediction: not worth the time to measure, unless it is brief
BRIEF = 0.001  # seconds
SLOWEST_BASELINE = 0.02  # seconds


@dataclass(frozen=True)
class Sample:
    name: str  # of a backend, or of a step in preparing a weight
    work: Work
    seconds: float


@dataclass(frozen=True)
class Race:
    """Samples that were timed side by side."""

    samples: list[Sample]
    control: float | None = None  # the dense control's seconds in the same rounds
    busy: bool = False


def collect(
    results: Iterable[T | None],
    seconds: float,
    fewest: int,
    advance: Callable[[float], object] = lambda share: None,
    clock: Callable[[], float] = working_clock,
) -> list[T]:
    """Take results for about `seconds`, and until there are `fewest`. None does not count."""
    taken, start, spent = [], clock(), 0.0
    for result in results:
        if result is not None:
            taken.append(result)
        before, spent = spent, clock() - start
        advance((min(spent, seconds) - min(before, seconds)) / seconds)
        if spent >= seconds and len(taken) >= fewest:
            break
    return taken


def control_call(problem: Problem) -> Callable[[], object]:
    """A dense product that fits in cache: its time follows the machine's speed of the moment."""
    size = 1024 if problem.device.type == "cuda" else 192
    x = torch.ones(size, size, dtype=torch.float32, device=problem.device)
    return lambda: torch.nn.functional.linear(x, x)


def layer_overhead(timer: Timer, working_set: int) -> float:
    """The seconds that a call through a layer takes beyond its backend's own time.

    It is the same for every backend. It is greater in a large model, where the layer's own objects
    have left the cache.
    """
    x = torch.ones(4, 4, dtype=torch.float32, device="cpu")
    # Built from its parts, since planning would read the very profile that is being replaced.
    source = Source(DenseMatrix(x))
    problem = problem_of(source.matrix, working_set)
    estimator = Estimator(problem, price(None, "cpu", "float32", 1))

    def calls() -> dict[str, Callable[[], object]]:
        packed = PlannedWeight(source, estimator, planner.Selection.only(DENSE), Options())
        layer = SparseLinear(4, 4, bias=False, device="meta")
        layer.weight = parameter(packed, Options())
        return {"bare": lambda: torch.nn.functional.linear(x, x), "layer": lambda: layer(x)}

    evict = eviction(problem)
    with torch.no_grad():
        timings = timer.race(calls(), Cold(evict, calls()) if evict else None)
    return max(timings["layer"].seconds - timings["bare"].seconds, 0.0)


def sample(
    case: Case,
    format: Format,
    guide: Pricing | None,
    timer: Timer,
    overhead: float = 0.0,
) -> Iterator[Race]:
    """Time the preparing of one weight, and then a race at each of its row counts.

    `guide` tells which backends are too slow here to be worth timing.
    """
    weight = in_format(synthetic.pruned(case.shape, case.sparsity, case.pattern), format)
    start = working_clock()
    source = Source(weight, may_time=False)
    problem = problem_of(source.matrix, case.working_set)
    setup = [Sample(ANALYSIS, setup_work(problem.weights), working_clock() - start)]
    entrants = {rows: _entrants(problem, rows, guide) for rows in case.rows}
    contest = Contest(source, problem, case.rows)

    compressing = _seconds(lambda: source.csr)
    by_layout = {b.layout: b for backends in entrants.values() for b in backends}
    for layout, backend in by_layout.items():
        seconds = _seconds(functools.partial(contest.stored, backend))
        if not layout.is_dense:
            seconds += compressing
        setup.append(Sample(packing(layout.name), packing_work(problem, True), seconds))
    yield Race(setup)

    for rows, backends in entrants.items():
        calls = contest.calls(backends, rows)
        if contest.evict is None:
            calls[CONTROL] = control_call(problem)
        timings = contest.race(calls, rows, timer)
        samples = [
            Sample(b.name, b.work(problem, rows), timings[b.name].seconds + overhead)
            for b in backends
        ]
        control = timings[CONTROL].seconds if CONTROL in timings else None
        yield Race(samples, control, any(timing.busy for timing in timings.values()))


def _entrants(problem: Problem, rows: int, guide: Pricing | None) -> list[Backend]:
    able = planner.contenders(problem)
    if problem.format.name != MATRIX_FORMAT:
        able = [backend for backend in able if backend.name not in MATRIX_MODELS]
    if guide is None:
        return able
    estimator = Estimator(problem, guide)
    times = {b: estimator(b, rows).seconds for b in able if estimator.knows(b, rows)}
    limit = max(HOPELESS * min(times.values(), default=0), BRIEF)
    return [
        b
        for b in able
        if times.get(b, 0) <= (max(limit, SLOWEST_BASELINE) if b.layout.is_dense else limit)
    ]


def _seconds(call: Callable[[], object]) -> float:
    start = working_clock()
    call()
    return working_clock() - start
