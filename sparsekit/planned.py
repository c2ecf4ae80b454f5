"""Analyse a weight, choose its layouts and pack it. Layers and `PackedWeight` run on the result."""

import dataclasses
import functools
import math
import warnings
from typing import Any

import torch

from .backends.contract import Problem, Run, Stored
from .backends.dense import Plain
from .backends.registry import BACKENDS, DENSE
from .backends.source import Source
from .errors import DtypeError, SparsekitWarning
from .host import devices
from .host.torch_private import Check
from .options import Options, checked_rows
from .planning import planner, store
from .planning.measuring import measured
from .planning.planner import Estimator, Plan, Selection
from .weights.matrix import FLOATS, DenseMatrix, Matrix, dtype_name
from .weights.structure import Structure, imagined, survey

REMEMBERED = 256  # shapes of x; beyond this, planning starts afresh and memory stays flat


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
        self._stored = {
            each: each.pack(source, problem, options.rows) for each in selection.layouts
        }
        self._plans: dict[tuple[int, int], Plan] = {}
        self._runs: dict[tuple[tuple[int, ...], int], Run] = {}
        self.routes: dict[tuple[torch.Size, bool, int], tuple[Check, Run]] = {}  # see `dispatch`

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
            plan = planner.plan(self.current_estimator(), self.selection, self.options, rows)
            remember(self._plans, key, plan)
        return plan

    def to_dense(self) -> torch.Tensor:
        """A new tensor, equal to the weight that was packed."""
        return next(iter(self._stored.values())).to_dense()

    def to_tensor(self) -> torch.Tensor:
        """Like `to_dense`, but sparse if the weight may be too large to be dense."""
        return next(iter(self._stored.values())).to_tensor()

    def run_for(self, leading: tuple[int, ...]) -> Run:
        key = leading, torch.get_num_threads()
        run = self._runs.get(key)
        if run is None:
            if 0 in leading or 0 in self.shape:
                return self._run_empty
            for held in () if self._runs else self.selection.backends:
                held.load(self.estimator.problem)  # the first call may stall, and no later one
            backend = BACKENDS[self.plan(math.prod(leading)).backend]
            run = backend.bind(
                self._stored[backend.layout], self.current_estimator().problem, leading
            )
            if self.device.type == "cuda":
                run = functools.partial(_run_for_graphs, run, self._stored[backend.layout])
            remember(self._runs, key, run)
        return run

    def _run_empty(self, x: torch.Tensor, bias: torch.Tensor | None) -> torch.Tensor:
        y = x.new_zeros(*x.shape[:-1], self.shape[0])
        return y if bias is None else y.add_(bias)

    def readable(self) -> torch.Tensor:
        """The dense weight, without a copy if it is held that way. Only a storage writes to it."""
        plain = self._stored.get(DENSE.layout)
        return plain.tensor if isinstance(plain, Plain) else self.to_dense()

    def current_estimator(self) -> Estimator:
        problem, threads = self.estimator.problem, torch.get_num_threads()
        if threads == problem.threads or problem.gpu:
            return self.estimator
        return estimator_for(dataclasses.replace(problem, threads=threads))


_captured: dict[int, Stored] = {}  # kept for good: nothing tells when a CUDA graph is dropped


def _run_for_graphs(
    run: Run, stored: Stored, x: torch.Tensor, bias: torch.Tensor | None
) -> torch.Tensor:
    """A CUDA graph goes on reading this memory, even after the layer has let go of it."""
    if devices.is_capturing(x.device):
        _captured[id(stored)] = stored
    return run(x, bias)


def unanalysed(tensor: torch.Tensor, options: Options) -> PlannedWeight:
    """Dense on the tensor's own memory: no copy and no scan, so it sees later writes."""
    matrix = DenseMatrix(tensor, owned=True)
    structure = imagined(matrix.shape, 0.0)
    problem = Problem.here(structure, matrix.dtype, matrix.device)
    return PlannedWeight(Source(matrix), estimator_for(problem), Selection.only(DENSE), options)


def pack(matrix: Matrix, options: Options, may_time: bool = True) -> PlannedWeight:
    source = Source(matrix, may_time)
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
    """The one route to a decision, so that `explain` describes exactly what `prepare` does."""
    estimator = estimator_for(problem_of(source.matrix, options.working_set))
    if options.measure and source.may_time:
        estimator = measured(source, estimator, options)
    return estimator, planner.select(estimator, options)


def problem_of(matrix: Matrix, working_set: int | None = None) -> Problem:
    check_dtype(matrix.dtype)
    return Problem.here(survey(matrix), matrix.dtype, matrix.device, working_set or 0)


def check_dtype(dtype: torch.dtype) -> None:
    if dtype not in FLOATS:
        raise DtypeError(
            f"the weight is {dtype_name(dtype)}; make it float32, bfloat16, float16 or float64"
        )


def estimator_for(problem: Problem) -> Estimator:
    pricing = store.current_pricing(problem.hardware, dtype_name(problem.dtype), problem.threads)
    return Estimator(problem, pricing)


def remember(memory: dict[Any, Any], key: Any, value: Any) -> None:
    if len(memory) >= REMEMBERED:
        memory.clear()
    memory[key] = value
