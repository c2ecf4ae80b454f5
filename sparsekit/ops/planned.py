"""A weight in its chosen layouts. A converted layer and a `PackedWeight` each hold one."""

import copy
import dataclasses
import functools
import weakref
from collections.abc import Callable, Hashable
from typing import Any

import torch

from ..backends.contract import Layout, Operation, Run, Stored
from ..backends.dense import Plain
from ..backends.registry import BACKENDS, DENSE, TORCH_CSR
from ..backends.source import Source, runtime, warn_of_failure
from ..backends.torch_csr import Compressed, too_large
from ..backends.transposing import row_major
from ..errors import KernelError, UnsupportedError
from ..host import devices
from ..host.concurrency import cached_property
from ..host.modes import uncompiled, unwatched
from ..host.torch_private.shortcuts import Check
from ..kernels.cpu.dense import zeros
from ..options import Options, checked_rows
from ..planning import choice
from ..planning.analysis import estimator_for
from ..planning.estimator import Estimator
from ..planning.planner import Plan, Selection
from ..weights.formats.quantized import QuantizedMatrix, with_scales
from ..weights.matrix import DenseMatrix, Matrix, as_matrix, raw_bits
from ..weights.memory import is_row_major
from ..weights.structure import Structure
from .sparse.entries import Entries
from .sparse.nonfinite import guarded
from .sparse.pattern import Pattern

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
        self.with_zeros: Pattern | None = None  # a matrix's stored entries, if some are zeros
        # These four are made when they are first needed.
        self.transpose: PlannedWeight | None = None
        self.transpose_of: weakref.ref[PlannedWeight] | None = None
        self.pattern: Pattern | None = None
        self.declined: dict[tuple[int, bool], bool] = {}  # the cases in which no transpose pays
        self.repaying: dict[int, bool] = {}  # by rows: whether to pack it for a training step
        self._plans: dict[tuple[int, Operation | None, int], Plan] = {}
        self._forget_runs()
        self._has_kernels = False
        self.is_in_place = False  # it reads memory that others may write to
        self._by_columns: torch.Tensor | None = None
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
        self.routes: dict[Hashable, Route] = {}  # filled by `routes.add`
        self.last_route: Route | None = None
        self.other_routes: dict[Hashable, Any] = {}  # by `Convolution.fused`, and for a sparse x
        self._runs: dict[Hashable, Run] = {}

    @property
    def nbytes(self) -> int:
        """All the storage that it holds."""
        size = sum(stored.nbytes for stored in self.stored.values())
        if self.pattern is not None:
            size += self.pattern.nbytes
            if TORCH_CSR.layout in self.stored:  # whose arrays it has
                size -= self.pattern.offsets.nbytes + self.pattern.indices.nbytes
        is_copied = self.with_zeros is not None or TORCH_CSR.layout not in self.stored
        if is_copied and (kept := vars(self).get("kept_entries")):
            size += kept.values.nbytes
        size += 0 if self._by_columns is None else self._by_columns.nbytes
        return size + (self.transpose.nbytes if self.transpose else 0)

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

    @uncompiled
    def entries(self) -> Entries:
        """The weight as CSR. Unless it is held that way, each call unpacks its values."""
        with unwatched():
            stored, problem = self.stored.get(TORCH_CSR.layout), self.estimator.problem
            if not isinstance(stored, Compressed):
                if refusal := too_large(problem):
                    raise UnsupportedError(f"this needs the weight in CSR, but {refusal}; split it")
                stored = TORCH_CSR.layout.pack(Source(as_matrix(self.to_tensor())), problem, ())
            offsets, columns, values = stored.arrays
        self.pattern = self.pattern or Pattern(offsets, columns, self.shape, is_private=True)
        return Entries(self.pattern, values)

    @cached_property
    def kept_entries(self) -> Entries:
        """`entries` and any stored zeros, made once."""
        entries = self.entries()
        if self.with_zeros is None:
            return entries
        with unwatched():
            pattern = self.with_zeros.as_csr()
            values = entries.values.new_zeros(len(pattern.indices))
            values[pattern.places_of(entries.pattern)] = entries.values
        return Entries(pattern, values)

    @cached_property
    def lookup(self) -> Callable[[torch.Tensor], torch.Tensor] | None:
        """`Stored.lookup`, from any layout that has one."""
        return next(filter(None, (stored.lookup() for stored in self.stored.values())), None)

    def csr_pattern(self) -> Pattern:
        return self.pattern or self.entries().pattern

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
        twin.stored, twin.transpose_of, twin._by_columns = {}, None, None
        twin._forget_runs()
        vars(twin).pop("kept_entries", None)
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

    def by_columns(self) -> torch.Tensor:
        """The dense transpose, for a sparse x. It is kept, unless the values could change."""
        if self._by_columns is not None:
            return self._by_columns
        with unwatched():
            values = row_major(self.readable().T)
        if not self.is_in_place and 1 not in self.shape:  # which is its own transpose, not a copy
            self._by_columns = values
        return values

    def current_estimator(self) -> Estimator:
        """The estimator for torch's present thread count, which may have changed since packing."""
        problem, threads = self.estimator.problem, torch.get_num_threads()
        if threads == problem.threads or problem.gpu:
            return self.estimator
        return estimator_for(dataclasses.replace(problem, threads=threads))

    def run_for(self, shape: Any, operation: Operation | None = None) -> Run:
        """The fastest backend, bound for one `shape` of an operation; by default, of its own.

        `Problem.bind` asks the operation, which asks the backend.
        """
        key = shape, operation, torch.get_num_threads()
        run = self._runs.get(key)
        if run is None:
            self.load_kernels()
            problem = self.current_estimator().doing(operation).problem
            backend = BACKENDS[self.plan(problem.operation.rows(shape), operation).backend]
            stored = self.stored[backend.layout]
            run = problem.bind(backend, stored, shape)
            # On a GPU, a search for the sake of stored zeros would keep CSR out of CUDA graphs.
            drops_zeros = self.with_zeros is not None and self.device.type == "cpu"
            if self.arrived_sparse and (drops_zeros or not backend.layout.skips_zeros):
                # By a weak reference, since a cycle would delay freeing the weight.
                own = weakref.proxy(self)
                run = guarded(run, problem, shape, lambda: own.kept_entries)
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


def remember(memory: dict[Any, Any], key: Any, value: Any, most: int = REMEMBERED) -> None:
    """Add to a cache, emptying it first if it is full."""
    if len(memory) >= most:
        memory.clear()
    memory[key] = value
