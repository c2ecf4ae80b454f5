"""A weight that is analysed, planned and packed once."""

import dataclasses
import functools
import math
import warnings
from collections.abc import Iterable
from typing import Any

import torch

from .backends.contract import Problem, Run, Stored
from .backends.dense import Plain
from .backends.registry import BACKENDS, DENSE
from .backends.source import Source
from .errors import DtypeError, SparsekitWarning
from .host import devices
from .host.torch_private import Check
from .options import Options, checked_options, checked_rows
from .planning import planner, store
from .planning.measuring import measured
from .planning.planner import Estimator, Plan, Selection
from .weights.matrix import FLOATS, DenseMatrix, Matrix, Weight, as_matrix, dtype_name
from .weights.structure import Structure, survey

REMEMBERED = 256  # shapes of x; beyond this, planning starts afresh and memory stays flat


class PackedWeight:
    """A private, read-only copy of a weight, in the layouts that run it fastest.

    Make one with `prepare`, and pass it to `linear` or `matmul`.
    """

    def __init__(
        self, source: Source, estimate: Estimator, selection: Selection, options: Options
    ) -> None:
        problem = estimate.problem
        self.structure: Structure = problem.structure
        self.shape: tuple[int, int] = problem.structure.shape
        self.dtype: torch.dtype = problem.dtype
        self.device: torch.device = problem.device
        self._estimate, self._selection, self._options = estimate, selection, options
        self._stored = {
            each: each.pack(source, problem, options.rows) for each in selection.layouts
        }
        self._plans: dict[tuple[int, int], Plan] = {}
        self._runs: dict[tuple[tuple[int, ...], int], Run] = {}
        self._routes: dict[tuple[torch.Size, bool, int], tuple[Check, Run]] = {}  # see `calling`

    @property
    def nbytes(self) -> int:
        """All the storage that it holds."""
        return sum(stored.nbytes for stored in self._stored.values())

    def plan(self, rows: int) -> Plan:
        """How a product with this many rows runs, at torch's present thread count."""
        key = rows, torch.get_num_threads()
        plan = self._plans.get(key) if type(rows) is int else None
        if plan is None:
            rows = checked_rows(rows, 0)
            plan = planner.plan(self._estimator(), self._selection, self._options, rows)
            remember(self._plans, key, plan)
        return plan

    def to_dense(self) -> torch.Tensor:
        """A new tensor, equal to the weight that was packed."""
        return next(iter(self._stored.values())).to_dense()

    def __repr__(self) -> str:
        n_out, n_in = self.shape
        backends = ", ".join(dict.fromkeys(self.plan(rows).backend for rows in self._options.rows))
        facts = f"{dtype_name(self.dtype)}, {self.structure.sparsity:.1%} zeros"
        return f"PackedWeight({n_out}x{n_in}, {facts}, {backends}, {self.nbytes:,} bytes)"

    def __deepcopy__(self, memo: dict[int, Any]) -> "PackedWeight":
        return self  # it never changes

    def __reduce__(self) -> tuple[Any, ...]:
        """Layouts suit one machine, so a pickle holds the entries, and loading packs them again."""
        return _unpickle, (
            next(iter(self._stored.values())).to_tensor(),
            dataclasses.asdict(self._options),
        )

    def _run(self, leading: tuple[int, ...]) -> Run:
        key = leading, torch.get_num_threads()
        run = self._runs.get(key)
        if run is None:
            if 0 in leading or 0 in self.shape:
                return self._run_empty
            for held in () if self._runs else self._selection.backends:
                held.load(self._estimate.problem)  # the first call may stall, and no later one
            backend = BACKENDS[self.plan(math.prod(leading)).backend]
            run = backend.bind(self._stored[backend.layout], self._estimator().problem, leading)
            if self.device.type == "cuda":
                run = functools.partial(_run_for_graphs, run, self._stored[backend.layout])
            remember(self._runs, key, run)
        return run

    def _run_empty(self, x: torch.Tensor, bias: torch.Tensor | None) -> torch.Tensor:
        y = x.new_zeros(*x.shape[:-1], self.shape[0])
        return y if bias is None else y.add_(bias)

    def _readable(self) -> torch.Tensor:
        """The dense weight, without a copy if it is held that way. Only a vault writes to it."""
        plain = self._stored.get(DENSE.layout)
        return plain.tensor if isinstance(plain, Plain) else self.to_dense()

    def _estimator(self) -> Estimator:
        problem, threads = self._estimate.problem, torch.get_num_threads()
        if threads == problem.threads or problem.gpu:
            return self._estimate
        return estimator(dataclasses.replace(problem, threads=threads))


_captured: dict[int, Stored] = {}  # kept for good: nothing tells when a CUDA graph is dropped


def _run_for_graphs(
    run: Run, stored: Stored, x: torch.Tensor, bias: torch.Tensor | None
) -> torch.Tensor:
    """A CUDA graph goes on reading this memory, even after the layer has let go of it."""
    if devices.is_capturing(x.device):
        _captured[id(stored)] = stored
    return run(x, bias)


def prepare(
    weight: Weight | PackedWeight,
    *,
    rows: int | Iterable[int] | None = None,
    backend: str | None = None,
    memory_budget: float = 1.0,
    working_set: int | None = None,
    measure: bool = False,
) -> PackedWeight:
    """Analyse, plan and pack a weight of shape (out, in), for `linear` and `matmul`.

    Args:
        weight: A dense or sparse torch tensor, an ndarray, or a scipy sparse array. It is copied:
            later writes to it are not seen, and it gets no gradient.
        rows: The row count or counts to plan for; by default 1, 16, 128 and 1,024.
        backend: Force one of `backend_names()`, or "numba" for the best of our own kernels.
        memory_budget: The most storage to hold, as a multiple of the dense weight's bytes.
        working_set: Bytes of weights used between two calls with this one; by default its own.
        measure: Time the close candidates now, and keep the winner.
    """
    options = checked_options(rows, backend, memory_budget, working_set, measure)
    return pack(matrix_of(weight), options)


def unanalysed(tensor: torch.Tensor, options: Options) -> PackedWeight:
    """Dense on the tensor's own memory: no copy and no scan, so it sees later writes."""
    matrix = DenseMatrix(tensor, owned=True)
    structure = Structure._imagined(matrix.shape, 0.0)
    problem = Problem.here(structure, matrix.dtype, matrix.device)
    return PackedWeight(Source(matrix), estimator(problem), Selection.only(DENSE), options)


def matrix_of(weight: Weight | PackedWeight) -> Matrix:
    if isinstance(weight, PackedWeight):
        return as_matrix(next(iter(weight._stored.values())).to_tensor())
    return as_matrix(weight)


def pack(matrix: Matrix, options: Options, may_time: bool = True) -> PackedWeight:
    source = Source(matrix, may_time)
    estimate, selection = decide(source, options)
    if selection.over_budget:
        share = selection.nbytes / max(estimate.problem.dense_bytes, 1)
        warnings.warn(
            f"no layout fits memory_budget={options.memory_budget:g}, so this weight holds the "
            f"smallest, at {share:.2f} of its dense size. Raise the budget, or prune further.",
            SparsekitWarning,
            stacklevel=3,
        )
    return PackedWeight(source, estimate, selection, options)


def decide(source: Source, options: Options) -> tuple[Estimator, Selection]:
    """The one route to a decision, so that `explain` describes exactly what `prepare` does."""
    estimate = estimator(problem_of(source.matrix, options.working_set))
    if options.measure and source.may_time:
        estimate = measured(source, estimate, options)
    return estimate, planner.select(estimate, options)


def problem_of(matrix: Matrix, working_set: int | None = None) -> Problem:
    check_dtype(matrix.dtype)
    return Problem.here(survey(matrix), matrix.dtype, matrix.device, working_set or 0)


def check_dtype(dtype: torch.dtype) -> None:
    if dtype not in FLOATS:
        raise DtypeError(
            f"the weight is {dtype_name(dtype)}; make it float32, bfloat16, float16 or float64"
        )


def estimator(problem: Problem) -> Estimator:
    pricing = store.current_pricing(problem.hardware, dtype_name(problem.dtype), problem.threads)
    return Estimator(problem, pricing)


def remember(memory: dict[Any, Any], key: Any, value: Any) -> None:
    if len(memory) >= REMEMBERED:
        memory.clear()
    memory[key] = value


def _unpickle(weight: torch.Tensor, options: dict[str, Any]) -> PackedWeight:
    return prepare(weight, **options)
