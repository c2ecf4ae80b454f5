"""Analyse a weight, choose its layouts, and pack it. Layers and `PackedWeight` run the result."""

import contextlib
import dataclasses
import functools
import math
import warnings
from typing import Any

import torch

from .backends.contract import Layout, Problem, Run, Stored
from .backends.cpu.numba_base import too_empty
from .backends.dense import Plain
from .backends.registry import BACKENDS, DENSE
from .backends.source import Source, warn_of_failure
from .errors import KernelError, SparsekitWarning
from .host import devices
from .host.modes import unwatched
from .host.torch_private import Check
from .options import Options, checked_rows
from .planning import planner, store
from .planning.measuring import measured
from .planning.planner import Estimator, Plan, Selection
from .planning.prices import with_stock_of
from .weights.matrix import DenseMatrix, InPlaceMatrix, Matrix, as_matrix, dtype_name
from .weights.memory import is_row_major
from .weights.quantized import as_asked
from .weights.structure import Structure, imagined, survey

REMEMBERED = 256  # shapes of x; beyond this, planning starts afresh and memory stays flat


@dataclasses.dataclass(frozen=True, slots=True)
class Route:
    """The short way to a backend, for operands like some that have been checked."""

    accepts: Check  # takes x and the bias
    run: Run


class PlannedWeight:
    """A weight in its chosen layouts, with the plan and the bound kernel for each row count."""

    def __init__(
        self, source: Source, estimator: Estimator, selection: Selection, options: Options
    ) -> None:
        problem = estimator.problem
        self.structure: Structure = problem.structure
        self.shape: tuple[int, int] = problem.structure.shape
        self.dtype: torch.dtype = problem.dtype
        self.device: torch.device = problem.device
        self.estimator, self.selection, self.options = estimator, selection, options
        self.routes: dict[tuple[torch.Size, bool, int], Route] = {}  # filled by `dispatch`
        self.last_route: Route | None = None
        self._plans: dict[tuple[int, int], Plan] = {}
        self._runs: dict[tuple[tuple[int, ...], int], Run] = {}
        self._has_kernels = False
        try:
            self._stored = self._packed(source, selection)
        except KernelError as error:
            self._fall_back(source, error)

    @property
    def nbytes(self) -> int:
        """All the storage that it holds."""
        return sum(stored.nbytes for stored in self._stored.values())

    def plan(self, rows: int) -> Plan:
        """How a product with this many rows runs, at torch's present thread count."""
        plans, key = self._plans, (rows, torch.get_num_threads())
        plan = plans.get(key) if type(rows) is int else None
        if plan is None:
            rows = checked_rows(rows, 0)
            plan = planner.plan(self.current_estimator(), self.selection, self.options, rows)
            remember(plans, key, plan)
        return plan

    def to_dense(self) -> torch.Tensor:
        """A new tensor, equal to the weight that was packed."""
        with unwatched():
            return next(iter(self._stored.values())).to_dense()

    def to_tensor(self) -> torch.Tensor:
        """Like `to_dense`, but sparse if the weight may be too large to be dense."""
        with unwatched():
            return next(iter(self._stored.values())).to_tensor()

    def readable(self) -> torch.Tensor:
        """The dense weight, without a copy if it is held that way. Only its layer may write."""
        plain = self._stored.get(DENSE.layout)
        return plain.tensor if isinstance(plain, Plain) else self.to_dense()

    def current_estimator(self) -> Estimator:
        """The estimator for torch's present thread count, which may have changed since packing."""
        problem, threads = self.estimator.problem, torch.get_num_threads()
        if threads == problem.threads or problem.gpu:
            return self.estimator
        return estimator_for(dataclasses.replace(problem, threads=threads))

    def run_for(self, leading: tuple[int, ...]) -> Run:
        """The product for an x whose shape, less its width, is `leading`."""
        key = leading, torch.get_num_threads()
        run = self._runs.get(key)
        if run is None:
            if 0 in leading or 0 in self.shape:
                return self._run_empty
            if not self._has_kernels:
                self._load_kernels()
            backend = BACKENDS[self.plan(math.prod(leading)).backend]
            stored = self._stored[backend.layout]
            run = backend.bind(stored, self.current_estimator().problem, leading)
            if self.device.type == "cuda":
                run = functools.partial(_run_for_graphs, run, stored)
            remember(self._runs, key, run)
        return run

    def _packed(self, source: Source, selection: Selection) -> dict[Layout, Stored]:
        problem, rows = self.estimator.problem, self.options.rows
        return {layout: layout.pack(source, problem, rows) for layout in selection.layouts}

    def _load_kernels(self) -> None:
        """Load all that any row count could need, so that only the first call can stall."""
        try:
            for backend in self.selection.backends:
                backend.load(self.estimator.problem)
        except KernelError as error:
            with unwatched():
                self._fall_back(Source(as_matrix(self.to_tensor()), may_time=False), error)
        self._has_kernels = True

    def _fall_back(self, source: Source, error: KernelError) -> None:
        """Hold the weight in a layout that needs no kernel: dense, unless that would be huge."""
        problem, csr = self.estimator.problem, BACKENDS["torch_csr"]
        is_huge = too_empty(problem) and not isinstance(source.matrix, DenseMatrix)
        backend = csr if is_huge and csr.refusal(problem) is None else DENSE
        size = backend.layout.nbytes(problem)
        selection = Selection((backend.layout,), (backend,), size, is_fallback=True)
        self._stored, self.selection, self._plans = self._packed(source, selection), selection, {}
        warn_of_failure(error)

    def _run_empty(self, x: torch.Tensor, bias: torch.Tensor | None) -> torch.Tensor:
        y = x.new_zeros(*x.shape[:-1], self.shape[0])
        return y if bias is None else y.add_(bias)


_captured: dict[int, Stored] = {}  # kept for good: nothing tells when a CUDA graph is dropped


def _run_for_graphs(
    run: Run, stored: Stored, x: torch.Tensor, bias: torch.Tensor | None
) -> torch.Tensor:
    """Run, and keep the weight alive if a CUDA graph is recording its address."""
    if devices.is_capturing(x.device):
        _captured[id(stored)] = stored
    return run(x, bias)


def unanalysed(tensor: torch.Tensor, options: Options) -> PlannedWeight:
    """A dense plan on the tensor's own memory. Nothing is copied, so it sees later writes."""
    matrix = InPlaceMatrix(tensor)
    structure, working_set = imagined(matrix.shape, 0.0), options.working_set or 0
    estimator = estimator_for(Problem.here(structure, matrix.dtype, matrix.device, working_set))
    selection = planner.select_in_place(estimator, options, is_row_major(tensor))
    return PlannedWeight(Source(matrix), estimator, selection, options)


def pack(matrix: Matrix, options: Options, may_time: bool = True) -> PlannedWeight:
    """Plan and pack a weight, with a warning if it cannot be held within the budget."""
    source = Source(as_asked(matrix, options.quantize), may_time)
    estimator, selection = decide(source, options)
    if selection.over_budget:
        share = selection.nbytes / max(estimator.problem.dense_bytes, 1)
        warnings.warn(
            f"no layout fits memory_budget={options.memory_budget:g}, so this weight holds the "
            f"smallest, at {share:.2f} of its dense size. Raise the budget, or prune further.",
            SparsekitWarning,
            stacklevel=3,
        )
    return PlannedWeight(source, estimator, selection, options)


def decide(source: Source, options: Options) -> tuple[Estimator, Selection]:
    """Choose a weight's layouts. `explain` calls this too, so it describes what `prepare` does."""
    estimator = estimator_for(problem_of(source.matrix, options.working_set))
    if options.measure and source.may_time:
        with contextlib.suppress(KernelError):  # predictions stand in; a call would then warn
            estimator = measured(source, estimator, options)
    return estimator, planner.select(estimator, options)


def problem_of(matrix: Matrix, working_set: int | None = None) -> Problem:
    """Analyse a weight, as a problem on this machine."""
    format = matrix.format  # which refuses a dtype before any time is spent on it
    return Problem.here(survey(matrix), matrix.dtype, matrix.device, working_set or 0, format)


def estimator_for(problem: Problem) -> Estimator:
    """An estimator with the prices that are in force."""
    pricing = store.current_pricing(problem.hardware, problem.format.name, problem.threads)
    if problem.format.is_quantized:
        floats = store.current_pricing(problem.hardware, dtype_name(problem.dtype), problem.threads)
        pricing = with_stock_of(pricing, floats)
    return Estimator(problem, pricing)


def remember(memory: dict[Any, Any], key: Any, value: Any) -> None:
    """Add to a cache, emptying it first if it is full."""
    if len(memory) >= REMEMBERED:
        memory.clear()
    memory[key] = value
