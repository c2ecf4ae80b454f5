"""Time `W @ b` on graphs and bands, and the other work that only sparse operands need."""

import dataclasses
import functools
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass

import torch

from ..backends.contract import OWN_MATMUL, Work
from ..backends.csr_counting import SAMPLING, SCIPY, TORCH_MATMUL, csr_work
from ..backends.matmul import MATMUL, transposing_work
from ..backends.registry import NUMBA_CSR, TORCH_CSR
from ..backends.source import Source
from ..backends.transposing import row_major
from ..host.timing import Timer
from ..ops.sparse import weight_gradient
from ..ops.sparse.pattern import Pattern
from ..planning.analysis import problem_of
from ..planning.measuring import Contest, operands
from ..weights import synthetic
from ..weights.matrix import DenseMatrix, SparseMatrix
from .cases import Case, between, cases, in_bands, spread_points
from .sampling import Race, Sample

FEWEST_NODES, MOST_NODES, MOST_ENTRIES = 2e2, 2e6, 4e6
LARGEST_PRODUCT, LARGEST_RESULT = 6e7, 2e7  # multiply-adds, and numbers
LARGEST_FOR_PEERS = 1e7  # multiply-adds: they are slow, so beyond this they are seldom timed
_COLUMN_BANDS = [(1, 1), (2, 8), (9, 40), (41, 256)]

_Entrants = Mapping[str, tuple[Callable[[], object], Work]]


@dataclass(frozen=True)
class MatrixCase:
    nodes: int
    entries: int
    skew: float | None  # a graph's; None for a band
    dtype: str
    columns: tuple[int, ...]
    has_peers: bool  # at any size


def matrix_cases() -> Iterator[MatrixCase]:
    """Yield cases without end. The first few already cover the whole range."""
    for number, (size, degree, skew, *places) in enumerate(spread_points(6)):
        nodes = round(between(FEWEST_NODES, MOST_NODES, size**1.2))
        entries = round(min(nodes * between(3, 200, degree**2), MOST_ENTRIES, nodes**2 / 8))
        most = int(min(LARGEST_PRODUCT / entries, LARGEST_RESULT / nodes))
        columns = {min(count, most) for count in in_bands(_COLUMN_BANDS, [0, *places])}
        if number % 4 > 1:  # real widths are often whole vectors
            columns = {count // 16 * 16 or count for count in columns}
        yield MatrixCase(
            nodes,
            entries,
            skew=None if number % 3 == 1 else 0.85 * float(skew) ** 0.5,
            dtype="float64" if number % 2 else "float32",
            columns=tuple(sorted(columns)),
            has_peers=number % 5 == 3,
        )


def matrix_races(timer: Timer, overhead: float) -> Iterator[list[Race]]:
    """Yield, without end, the races on one matrix and on one layer's gradient."""
    timer = dataclasses.replace(timer, retries=0)  # more cases are worth more than steadier ones
    layers = (case for case in cases() if not case.working_set and case.sparsity >= 0.5)
    for matrix, layer in zip(matrix_cases(), layers, strict=False):
        yield [*_products(matrix, timer, overhead), _gradient(layer, timer)]


def _products(case: MatrixCase, timer: Timer, overhead: float) -> Iterator[Race]:
    if case.skew is None:
        array = synthetic.banded(case.nodes, case.entries // case.nodes).astype(case.dtype)
    else:
        array = synthetic.graph(case.nodes, case.entries, case.skew).astype(case.dtype)
    source = Source(SparseMatrix(array), may_time=False)
    problem = dataclasses.replace(problem_of(source.matrix), operation=MATMUL)
    contest = Contest(source, problem, case.columns)
    for columns in case.columns:
        has_peers = case.has_peers or array.nnz * columns <= LARGEST_FOR_PEERS
        backends = [NUMBA_CSR, TORCH_CSR] if has_peers else [NUMBA_CSR]
        able = [backend for backend in backends if backend.refusal(problem) is None]
        calls, entrants = contest.calls(able, columns), {}
        for backend in able:
            ((name, work),) = backend.priced_work(problem, columns)
            entrants[name] = calls[backend.name], work
        if has_peers:
            b = torch.ones(case.nodes, columns, dtype=problem.dtype, device="cpu")
            product = functools.partial(array.__matmul__, b.numpy())
            entrants[SCIPY] = product, csr_work(problem, columns, 1)
            for name, work in transposing_work(problem, columns):
                entrants[name] = functools.partial(_transpose_twice, b), work
        yield _race(entrants, timer, {OWN_MATMUL: overhead, TORCH_MATMUL: overhead})


def _transpose_twice(b: torch.Tensor) -> None:
    row_major(row_major(b.T).T)


def _gradient(case: Case, timer: Timer) -> Race:
    source = Source(DenseMatrix(synthetic.pruned(case.shape, case.sparsity, case.pattern)))
    problem, rows = problem_of(source.matrix), max(case.rows)
    offsets, columns, _ = TORCH_CSR.layout.pack(source, problem, ()).arrays
    pattern = Pattern(offsets, columns, case.shape, is_private=True)
    x = operands(problem, rows)[0]
    grad = x.new_ones(rows, case.shape[0])
    call = functools.partial(weight_gradient.at_entries, pattern, x, grad, problem)
    return _race({SAMPLING: (call, weight_gradient.work(problem, rows))}, timer, {})


def _race(entrants: _Entrants, timer: Timer, overheads: Mapping[str, float]) -> Race:
    with torch.no_grad(), torch.autocast("cpu", enabled=False):
        timings = timer.race({name: call for name, (call, _) in entrants.items()})
    samples = [
        Sample(name, work, timings[name].seconds + overheads.get(name, 0.0))
        for name, (_, work) in entrants.items()
    ]
    return Race(samples)
