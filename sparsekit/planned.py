"""Analyse a weight, choose its layouts, and pack it. Layers and `PackedWeight` run the result."""

import contextlib
import copy
import dataclasses
import functools
import warnings
import weakref
from collections.abc import Hashable
from typing import Any

import torch

from .backends.contract import Layout, Operation, Problem, Run, Stored
from .backends.convolution import operation_for
from .backends.dense import Plain
from .backends.registry import BACKENDS, DENSE, TORCH_CSR
from .backends.source import Source, runtime, warn_of_failure
from .backends.torch_csr import Compressed
from .errors import KernelError, SparsekitWarning
from .host import devices
from .host.modes import unwatched
from .host.torch_private import Check
from .kernels.dense import zeros
from .matrices.nonfinite import InCsr
from .matrices.pattern import Pattern
from .options import Options, checked_rows
from .planning import choice, first_use, planner, store
from .planning.estimator import Estimator
from .planning.measuring import measured
from .planning.planner import Plan, Selection
from .planning.prices import with_stock_of
from .weights.filters import Filter, InPlaceFilters
from .weights.formats.quantized import QuantizedMatrix, unless_erasing, with_scales
from .weights.matrix import DenseMatrix, InPlaceMatrix, Matrix, as_matrix, dtype_name, raw_bits
from .weights.memory import is_row_major
from .weights.spread import spread_of
from .weights.structure import Structure, imagined, survey

SIZE_ERROR, PADDING = 1.1, 64 << 10  # a factor, and bytes: what a predicted size is good for
REMEMBERED = 256  # shapes of x; beyond this, planning starts afresh and memory stays flat


@dataclasses.dataclass(frozen=True, slots=True)
class Route:
    """The short way to a backend, for a call like one that has been checked."""

    op: Hashable
    accepts: Check  # takes x and the bias
    run: Run


class PlannedWeight:
    """A weight in its chosen layouts, with the plan and the bound kernel for each row count."""

    def __init__(
        self,
        source: Source | dict[Layout, Stored],
        estimator: Estimator,
        selection: Selection,
        options: Options,
    ) -> None:
        """Pack a source, or take a weight that is in the selection's layouts already."""
        problem = estimator.problem
        self.structure: Structure = problem.structure
        self.shape: tuple[int, int] = problem.structure.shape
        self.dtype: torch.dtype = problem.dtype
        self.device: torch.device = problem.device
        self.estimator, self.selection, self.options = estimator, selection, options
        self.is_matrix, self.filter = problem.is_matrix, problem.filter
        self.arrived_sparse = self.structure.layout != "strided"  # as a matrix does, even in int8
        self._in_csr: InCsr | None = None
        # These four are made by `companions`, when they are first needed.
        self.transpose: PlannedWeight | None = None
        self.transpose_of: weakref.ref[PlannedWeight] | None = None
        self.pattern: Pattern | None = None
        self.declined: dict[tuple[int, bool], bool] = {}  # the cases in which no transpose pays
        self._plans: dict[tuple[int, Operation | None, int], Plan] = {}
        self._forget_runs()
        self._has_kernels = False
        self.was_read = False  # a product of torch's has unpacked it since it last ran
        self._scales: torch.Tensor | None = None  # if it is quantised, whatever its layouts keep
        if not isinstance(source, Source):
            self.stored = source
            return
        if isinstance(source.matrix, QuantizedMatrix):
            self._scales = source.matrix.scales
        try:
            self.stored = self._packed(source, selection)
        except KernelError as error:
            self._fall_back(source, error)

    def _forget_runs(self) -> None:
        self.routes: dict[Hashable, Route] = {}  # filled by `dispatch`
        self.last_route: Route | None = None
        self._runs: dict[Hashable, Run] = {}

    @property
    def nbytes(self) -> int:
        """All the storage that it holds."""
        size = sum(stored.nbytes for stored in self.stored.values())
        if self.pattern is not None:
            size += self.pattern.nbytes
            if TORCH_CSR.layout in self.stored:  # whose arrays it has
                size -= self.pattern.offsets.nbytes + self.pattern.indices.nbytes
        return size + sum(each.nbytes for each in (self.transpose, self._in_csr) if each)

    def plan(self, rows: int, operation: Operation | None = None) -> Plan:
        """How a product with this many rows runs, at torch's present thread count."""
        plans, key = self._plans, (rows, operation, torch.get_num_threads())
        plan = plans.get(key) if type(rows) is int else None
        if plan is None:
            estimator = self.current_estimator().doing(operation)
            plan = choice.plan(estimator, self.selection, self.options, checked_rows(rows, 0))
            remember(plans, key, plan)
        return plan

    def to_dense(self) -> torch.Tensor:
        """A new tensor, equal to the weight that was packed."""
        with unwatched():
            return next(iter(self.stored.values())).to_dense()

    def to_tensor(self) -> torch.Tensor:
        """Like `to_dense`, but sparse if the weight may be too large to be dense."""
        stored = next(iter(self.stored.values()))
        with unwatched():
            return stored.to_sparse() if self.is_matrix else stored.to_tensor()

    def to_matrix(self) -> Matrix:
        """The weight as it arrived, to be packed again or stored: as its codes, if it has any."""
        format, stored = self.estimator.problem.format, next(iter(self.stored.values()))
        with unwatched():
            if self._scales is None:
                matrix = as_matrix(self.to_tensor())
            elif (codes := stored.to_codes()) is None:
                matrix = with_scales(DenseMatrix(self.to_dense()), format, self._scales)
            else:
                matrix = QuantizedMatrix(format, DenseMatrix(codes, True), self._scales, self.dtype)
        matrix.layout, matrix.filter = self.structure.layout, self.filter
        return matrix

    def refilled(self, values: torch.Tensor) -> "PlannedWeight | None":
        """The same plan on the values of a dense CPU matrix; None if its zeros are elsewhere."""
        in_memory = values if values.is_contiguous() else values.T
        if not is_row_major(in_memory):
            return None
        try:
            is_as_full = zeros.count_nonzeros(raw_bits(in_memory), runtime()) == self.structure.nnz
            return self._refilled(values) if is_as_full else None
        except KernelError:
            return None

    def _refilled(self, values: torch.Tensor) -> "PlannedWeight | None":
        twin = copy.copy(self)
        twin.stored, twin.transpose_of, twin._in_csr = {}, None, None
        twin._forget_runs()
        for layout, stored in self.stored.items():
            if (fresh := stored.refilled(values, self.structure.nnz)) is None:
                return None
            twin.stored[layout] = fresh
        twin.transpose = self.transpose and self.transpose._refilled(values.T)
        return twin

    def readable(self) -> torch.Tensor:
        """The dense weight, without a copy if it is held that way. Only its layer may write."""
        plain = self.stored.get(DENSE.layout)
        return plain.tensor if isinstance(plain, Plain) and not self.filter else self.to_dense()

    def current_estimator(self) -> Estimator:
        """The estimator for torch's present thread count, which may have changed since packing."""
        problem, threads = self.estimator.problem, torch.get_num_threads()
        if threads == problem.threads or problem.gpu:
            return self.estimator
        return estimator_for(dataclasses.replace(problem, threads=threads))

    def run_for(self, shape: Any, operation: Operation | None = None) -> Run:
        """The fastest backend, bound for one `shape` of an operation; by default, of its own."""
        key = shape, operation, torch.get_num_threads()
        run = self._runs.get(key)
        if run is None:
            self.load_kernels()
            problem = self.current_estimator().doing(operation).problem
            backend = BACKENDS[self.plan(problem.operation.rows(shape), operation).backend]
            stored = self.stored[backend.layout]
            run = problem.bind(backend, stored, shape)
            if self.arrived_sparse and not isinstance(stored, Compressed):
                self._in_csr = self._in_csr or InCsr(stored, self.estimator.problem)
                run = self._in_csr.guarding(run, problem.operation, shape)
            if self.device.type == "cuda" and not self.options.frozen:  # which is never repacked
                run = functools.partial(_run_for_graphs, run, stored)
            remember(self._runs, key, run)
        return run

    def _packed(self, source: Source, selection: Selection) -> dict[Layout, Stored]:
        problem, rows = self.estimator.problem, self.options.rows
        return {layout: layout.pack(source, problem, rows) for layout in selection.layouts}

    def load_kernels(self) -> None:
        """Load all that any row count could need, so that only the first call can stall."""
        if self._has_kernels:
            return
        problem = self.estimator.problem
        try:
            for backend in self.selection.backends:
                problem.operation.load(backend, problem)
        except KernelError as error:
            with unwatched():
                self._fall_back(Source(self.to_matrix(), may_time=False), error)
        self._has_kernels = True

    def _fall_back(self, source: Source, error: KernelError) -> None:
        """Hold the weight where it needs no kernel: in CSR if it is a matrix, and else dense."""
        problem, csr = self.estimator.problem, TORCH_CSR
        backend = csr if problem.is_matrix and csr.refusal(problem) is None else DENSE
        size = backend.layout.nbytes(problem)
        selection = Selection((backend.layout,), (backend,), size, is_fallback=True)
        self.stored, self.selection, self._plans = self._packed(source, selection), selection, {}
        warn_of_failure(error)


_captured: dict[int, Stored] = {}  # kept for good: nothing tells when a CUDA graph is dropped


def _run_for_graphs(
    run: Run, stored: Stored, x: torch.Tensor, bias: torch.Tensor | None
) -> torch.Tensor:
    """Run, and keep the weight alive if a CUDA graph is recording its address."""
    if devices.is_capturing(x.device):
        _captured[id(stored)] = stored
    return run(x, bias)


def unanalysed(
    tensor: torch.Tensor, options: Options, filter: Filter | None = None
) -> PlannedWeight:
    """A dense plan on the tensor's own memory. Nothing is copied, so it sees later writes."""
    matrix = InPlaceFilters(tensor, filter) if filter else InPlaceMatrix(tensor)
    structure, working_set = imagined(matrix.shape, 0.0), options.working_set or 0
    problem = Problem.here(structure, matrix.dtype, matrix.device, working_set)
    estimator = estimator_for(dataclasses.replace(problem, operation=operation_for(filter)))
    selection = planner.select_in_place(estimator, options, is_row_major(tensor))
    return PlannedWeight(Source(matrix), estimator, selection, options)


def pack(matrix: Matrix, options: Options, may_time: bool = True) -> PlannedWeight:
    """Plan and pack a weight, with a warning if it cannot be held within the budget."""
    matrix, options = rounded_or_warn(matrix, options)
    source = Source(matrix, may_time)
    estimator, selection = choose_layouts(source, options)
    packed = PlannedWeight(source, estimator, selection, options)
    dense_bytes, budget = max(estimator.problem.dense_bytes, 1), options.memory_budget
    expected = max(budget * dense_bytes, selection.nbytes) * SIZE_ERROR + PADDING
    if selection.over_budget and selection.nbytes > budget * dense_bytes:
        _warn(
            f"no layout fits memory_budget={budget:g}, so this weight holds the smallest, at "
            f"{selection.nbytes / dense_bytes:.2f} of its dense size. Raise the budget, or prune "
            "further."
        )
    elif packed.nbytes > expected and not (options.backend or packed.selection.is_fallback):
        share = packed.nbytes / dense_bytes
        _warn(
            f"this weight holds {share:.2g} of its dense size, past memory_budget={budget:g}: its "
            "non-zeros lie so unevenly that they needed more padding than was predicted. "
            f"backend='{'torch' if estimator.problem.gpu else 'numba'}_csr' needs none."
        )
    return packed


def rounded(matrix: Matrix, options: Options) -> tuple[Matrix, Options, str | None]:
    """The matrix under the option `quantize`, and the options that it is to be planned with.

    If rounding would erase something, both are for floats, and the third result says why.
    """
    matrix, erased = unless_erasing(matrix, options.quantize)
    return matrix, options.in_floats() if erased else options, erased


def rounded_or_warn(matrix: Matrix, options: Options) -> tuple[Matrix, Options]:
    matrix, options, erased = rounded(matrix, options)
    if erased:
        _warn(f"a weight runs in floats, since {erased}.")
    return matrix, options


def _warn(message: str) -> None:
    warnings.warn(message, SparsekitWarning, stacklevel=4)


def choose_layouts(
    source: Source, options: Options, problem: Problem | None = None
) -> tuple[Estimator, Selection]:
    """Choose a weight's layouts. `explain` calls this too, so it describes what `prepare` does."""
    problem = problem or problem_of(source.matrix, options.working_set)
    if options.frozen:
        problem = dataclasses.replace(problem, is_frozen=True)
    if source.may_time:
        first_use.probe_for(problem, options)
    estimator = estimator_for(problem)
    if options.measure and source.may_time:
        with contextlib.suppress(KernelError):  # predictions stand in; a call would then warn
            estimator = measured(source, estimator, options)
    return estimator, planner.select(estimator, options)


def problem_of(matrix: Matrix, working_set: int | None = None) -> Problem:
    """Analyse a weight, as a problem on this machine."""
    format = matrix.format  # which refuses a dtype before any time is spent on it
    problem = Problem.here(survey(matrix), matrix.dtype, matrix.device, working_set or 0, format)
    is_matrix = matrix.layout != "strided" and not format.is_quantized
    spread, operation = spread_of(matrix), operation_for(matrix.filter)
    return dataclasses.replace(problem, spread=spread, is_matrix=is_matrix, operation=operation)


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
