"""Calibrate a GPU: time the device's and the host's part of each call apart, and price each."""

import dataclasses
import functools
import itertools
import statistics
import time
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import NamedTuple

import numpy as np
import torch

from ..backends.contract import Backend, Problem, Work
from ..backends.counting import GPU_KNOTS
from ..backends.cuda import launching, trial
from ..backends.cuda.fragments import Fragments
from ..backends.cuda.gaps import Gaps
from ..backends.cuda.triton_base import TritonBackend, Unpacking
from ..backends.matmul import MATMUL
from ..backends.registry import BACKENDS, DENSE, TORCH_CSR
from ..backends.source import Source, warn_of_failure
from ..errors import KernelError
from ..host import gpu_timing
from ..host.timing import Timer
from ..planning import planner
from ..planning.analysis import problem_of
from ..planning.cost_model import HOST, Model, on_the_device
from ..planning.measuring import Contest
from ..planning.prices import MATRIX_FORMAT
from ..planning.profiles import Section
from ..weights import synthetic
from ..weights.formats import Format
from ..weights.formats.quantized import in_format
from ..weights.matrix import SparseMatrix, operand_dtype
from ..weights.structure import imagined
from .cases import between, in_bands, rounded_to, shape_of, spread_points
from .fitting import HELD_OUT
from .regression import fit
from .sampling import collect, control_call, layer_overhead

WEIGHTS = 1e6, 2e8
ROW_BANDS = [(1, 1), (2, 2), (3, 8), (9, 16), (17, 32), (33, 160), (161, 800), (801, 8192)]
ENTRIES = 2e5, 6e6
WIDTH_BANDS = [(2, 4), (5, 24), (25, 80), (81, 300)]
FEWEST_WEIGHTS = 8
COMPILED_AHEAD = 16  # cases
FEWEST_AT_A_KNOT = 4  # samples with at least its rows
LARGEST_PRODUCT = {2: 4e11, 4: 2e10, 8: 1e10}  # multiply-adds, by x's bytes: about a millisecond
LARGEST_CSR_PRODUCT = 1e9
MOST_ROWS: dict[type, int] = {Gaps: 8, Fragments: 160, Unpacking: 1}  # more would teach nothing
SLOWEST_HOST = 0.01  # seconds. cuSPARSELt 0.8 takes 0.24 for each call in float16.


class Case(NamedTuple):
    shape: tuple[int, int]
    zeros: float | str  # for a sparse matrix, "graph" or "band"
    rows: tuple[int, ...]
    entries: int = 0  # of a sparse matrix


class Sample(NamedTuple):
    backend: str
    problem: Problem
    rows: int
    device: float  # seconds
    host: float

    @property
    def name(self) -> str:
        """That of the model which prices it."""
        return BACKENDS[self.backend].priced_work(self.problem, self.rows)[0][0]

    @property
    def work(self) -> Work:
        return BACKENDS[self.backend].priced_work(self.problem, self.rows)[0][1]


def cases() -> Iterator[Case]:
    """Yield an evenly spread series of weights without end. One in three is 2:4."""
    for number, (size, aspect, density, *places) in enumerate(spread_points(11)):
        weights = between(*WEIGHTS, size)
        multiple = 8 if number % 7 == 6 else 256 if weights > 4e6 else 64
        shape = shape_of(weights, aspect, multiple)
        rows = [rounded_to(n, 8) if n > 32 else n for n in in_bands(ROW_BANDS, places)]
        zeros = 1 - between(0.75, 0.01, density**2)
        yield Case(shape, zeros if number % 3 else "2:4", tuple(rows))


def matrix_cases() -> Iterator[Case]:
    """Likewise, sparse matrices: graphs, and one band in three. `rows` are the widths of b."""
    for number, (size, degree, *places) in enumerate(spread_points(6)):
        entries = between(*ENTRIES, size)
        nodes = max(round(entries / between(3, 100, degree)), 128)
        widths = in_bands(WIDTH_BANDS, places)
        widths = [count if count < 8 or number % 2 else rounded_to(count, 4) for count in widths]
        yield Case(
            (nodes, nodes), "band" if number % 3 == 2 else "graph", (1, *widths), round(entries)
        )


def compile_kernels(formats: Iterable[Format], device: torch.device) -> None:
    """Compile the variants for the first cases side by side, which takes seconds and not a minute.

    Few later cases need another. A failure is left for the variant's own trial to report.
    """
    variants: list[launching.Variant] = []
    for format, case in itertools.product(formats, itertools.islice(cases(), COMPILED_AHEAD)):
        is_2_4, dtype = isinstance(case.zeros, str), operand_dtype(format, on_gpu=True)
        structure = imagined(case.shape, 0.5 if is_2_4 else float(case.zeros), is_2_4)
        problem = Problem.here(structure, dtype, device, format=format)
        for backend in BACKENDS.values():
            if isinstance(backend, TritonBackend) and backend.refusal(problem) is None:
                variants += backend.layout.variants(backend.layout.settings(problem), dtype)
    trial.first_fault(lambda: launching.load(variants, device))


def measure_section(
    format: Format,
    seconds: float,
    device: torch.device,
    priors: Mapping[str, Model],
    advance: Callable[[float], object] = lambda share: None,
) -> Section:
    """Time the backends for about `seconds`. `advance` is told each share of that as it passes.

    `priors` settle the prices that so few timings leave open.
    """
    timed = _weights(format, device, overhead=layer_overhead(Timer(15, 0.001), 0))
    weights = collect(timed, seconds, FEWEST_WEIGHTS, advance, time.perf_counter)
    problem = weights[0][0].problem
    control = gpu_timing.on_the_device({0: [control_call(problem)]}, device)[0]
    return Section(
        device=problem.hardware,
        dtype=format.name,
        threads=1,
        control=control.seconds,
        models=fit_models([sample for samples in weights for sample in samples], priors),
        held_out_error=held_out_error(weights, priors),
        busy=control.busy,
    )


def _weights(
    format: Format, device: torch.device, overhead: float
) -> Iterator[list[Sample] | None]:
    """Yield each weight's samples without end, or None for one that the card has no room for."""
    dropped: set[str] = set()
    # In float32 only cuBLAS and CSR can run, so half the cases are sparse matrices.
    both = itertools.chain.from_iterable(zip(cases(), matrix_cases(), strict=True))
    for case in both if format.name == MATRIX_FORMAT else cases():
        try:
            samples = list(_samples(case, format, device, overhead, dropped))
        except torch.OutOfMemoryError:  # a small card is calibrated on the smaller weights
            if not case.entries and np.prod(case.shape) < 10 * WEIGHTS[0]:
                raise
            samples = None
        yield samples


def _samples(
    case: Case, format: Format, device: torch.device, overhead: float, dropped: set[str]
) -> Iterator[Sample]:
    """Time one weight. A backend that fails, or is hopelessly slow on the host, is `dropped`."""
    contest = _contest(case, format, device)
    problem = contest.problem
    for backend in planner.contenders(problem):
        for rows in filter(functools.partial(_is_worth_timing, backend, problem), case.rows):
            try:
                if backend.name in dropped or _is_hopeless(contest, backend, rows):
                    dropped.add(backend.name)
                    break
            except KernelError as error:
                warn_of_failure(error)
                dropped.add(backend.name)
                break
            host = contest.on_the_host([backend], rows, alone=True)[backend.name].seconds
            own = contest.on_the_device([backend], rows, alone=True)[backend.name].seconds
            # Unpacking is followed by the dense product, whose price has the layer's overhead.
            host += 0.0 if isinstance(backend, Unpacking) else overhead
            yield Sample(backend.name, problem, rows, own, host)


def _contest(case: Case, format: Format, device: torch.device) -> Contest:
    if not case.entries:
        matrix = in_format(synthetic.pruned_on(device, case.shape, case.zeros), format, on_gpu=True)
        return Contest(Source(matrix, may_time=False), problem_of(matrix), case.rows)
    nodes = case.shape[0]
    if case.zeros == "band":
        matrix = SparseMatrix(synthetic.banded(nodes, min(max(case.entries // nodes, 1), 27)))
    else:
        matrix = SparseMatrix(synthetic.graph(nodes, case.entries, skew=0.4))
    matrix.device = device  # its arrays stay on the host until it is packed
    problem = dataclasses.replace(problem_of(matrix), operation=MATMUL)
    return Contest(Source(matrix, may_time=False), problem, case.rows)


def _is_worth_timing(backend: Backend, problem: Problem, rows: int) -> bool:
    if problem.is_matrix:
        return backend.layout is TORCH_CSR.layout
    if backend is TORCH_CSR:
        is_sparse = problem.structure.density < 0.3
        return is_sparse and problem.structure.nnz * rows <= LARGEST_CSR_PRODUCT
    is_brief = rows == 1 or problem.weights * rows <= LARGEST_PRODUCT[problem.dtype.itemsize]
    return is_brief and rows <= MOST_ROWS.get(type(backend), rows)


def _is_hopeless(contest: Contest, backend: Backend, rows: int) -> bool:
    call = contest.calls([backend], rows)[backend.name]
    timer = Timer(rounds=2, retries=0, warms_up=False)
    call()  # which may load a library
    return backend is not DENSE and timer.race({0: call})[0].seconds > SLOWEST_HOST


def fit_models(samples: Sequence[Sample], priors: Mapping[str, Model]) -> dict[str, Model]:
    by_backend = defaultdict(list)
    for sample in samples:
        by_backend[sample.name].append(sample)
    models = {}
    for name, own in by_backend.items():
        revision, prior = BACKENDS[name].revision if name in BACKENDS else 1, priors.get(name)
        tied = _tied_knots(own)
        timings = [(_merged(on_the_device(each.work), tied), each.device) for each in own]
        device = fit(timings, revision, prior)
        queueing = [({k: n for k, n in s.work.items() if k in HOST}, s.host) for s in own]
        host = fit(queueing, revision)
        prices = {**device.prices, **{kind: device.prices[last] for kind, last in tied.items()}}
        models[name] = dataclasses.replace(device, prices=prices | dict(host.prices))
    return models


def _tied_knots(samples: Sequence[Sample]) -> dict[str, str]:
    """The kinds of product that too few samples reach, each with the last kind that enough do.

    Left to itself, the fit could make such products free.
    """
    kinds = {knot: f"products_at_{knot}_rows" for knot in GPU_KNOTS}
    layers = [each for each in samples if not each.problem.is_matrix]
    counted = [each.rows for each in layers if each.work.keys() & kinds.values()]
    reached = [knot for knot in kinds if sum(rows >= knot for rows in counted) >= FEWEST_AT_A_KNOT]
    last = max(reached, default=max(kinds))
    return {kind: kinds[last] for knot, kind in kinds.items() if knot > last}


def _merged(work: Work, tied: Mapping[str, str]) -> Work:
    merged: dict[str, float] = defaultdict(float)
    for kind, count in work.items():
        merged[tied.get(kind, kind)] += count
    return merged


def held_out_error(weights: Sequence[Sequence[Sample]], priors: Mapping[str, Model]) -> float:
    """The median relative error of device times, on weights left out of a fit."""
    left_out = range(1, len(weights), HELD_OUT)
    models = fit_models(
        [s for i, own in enumerate(weights) if i not in left_out for s in own], priors
    )
    errors = [
        abs(models[sample.name].seconds(on_the_device(sample.work)) / sample.device - 1)
        for i in left_out
        for sample in weights[i]
        if sample.name in models
    ]
    return round(statistics.median(errors), 4)
