"""What a planned weight makes when it is first asked: its transpose, and its pattern.

A sparse matrix always may. A layer's weight is given them for its gradients only where they are
predicted to pay. If it is frozen, that is also only within its memory budget. One that trains has a
dense gradient and an optimiser's state already, so its transpose gets a budget of its own.
"""

import dataclasses
import weakref

from torch import Tensor

from .backends.csr_counting import SAMPLING
from .backends.registry import DENSE, TORCH_CSR
from .backends.source import Source
from .backends.torch_csr import Compressed, too_large
from .backends.transposing import row_major
from .errors import UnsupportedError
from .host.modes import uncompiled, unwatched
from .matrices import weight_gradient
from .matrices.entries import Entries
from .matrices.pattern import Pattern
from .options import Options
from .planned import PlannedWeight, estimator_for, pack, remember
from .planning import planner
from .weights.matrix import DenseMatrix, as_matrix
from .weights.spread import EVEN
from .weights.structure import supposed_transpose


@uncompiled
def transposed(packed: PlannedWeight) -> PlannedWeight:
    """The transpose, packed with the same options. That of an int8 weight is not rounded again."""
    if known := _known_transpose(packed):
        return known
    with unwatched():
        matrix = as_matrix(packed.to_tensor().t())
        matrix.layout = packed.structure.layout
        options = dataclasses.replace(packed.options, quantize=None)
        try:
            made = pack(matrix, options, may_time=False)
        except UnsupportedError:  # the transpose of a 2:4 weight is not 2:4, say
            made = pack(matrix, dataclasses.replace(options, backend=None), may_time=False)
    made.transpose_of, packed.transpose = weakref.ref(packed), made
    return made


def _known_transpose(packed: PlannedWeight) -> PlannedWeight | None:
    return packed.transpose or (packed.transpose_of() if packed.transpose_of else None)


def pattern(packed: PlannedWeight) -> Pattern:
    return packed.pattern or _with_pattern(packed)[0]


def entries(packed: PlannedWeight) -> Entries:
    """The weight as CSR. Unless it is held that way, each call unpacks its values."""
    return Entries(*_with_pattern(packed))


@uncompiled
def _with_pattern(packed: PlannedWeight) -> tuple[Pattern, Tensor]:
    with unwatched():
        stored = packed.stored.get(TORCH_CSR.layout)
        if not isinstance(stored, Compressed):
            problem = packed.estimator.problem
            if refusal := too_large(problem):
                raise UnsupportedError(f"this needs the weight in CSR, but {refusal}; split it")
            stored = TORCH_CSR.layout.pack(Source(as_matrix(packed.to_tensor())), problem, ())
        offsets, columns, values = stored.arrays
    packed.pattern = packed.pattern or Pattern(offsets, columns, packed.shape, is_private=True)
    return packed.pattern, values


def transposed_if_it_pays(packed: PlannedWeight, rows: int, trains: bool) -> PlannedWeight | None:
    """The transpose, for the gradient of this many rows of x, or None if dense is better."""
    if known := _known_transpose(packed):
        return known
    if not runs_sparse_floats(packed) or (rows, trains) in packed.declined:
        return None
    problem = packed.current_estimator().problem
    structure = supposed_transpose(problem.structure)
    estimator = estimator_for(dataclasses.replace(problem, structure=structure, spread=EVEN))
    room = packed.options.memory_budget * problem.dense_bytes - (0 if trains else packed.nbytes)
    options = Options((rows,), memory_budget=max(room, 1) / problem.dense_bytes)
    selection = planner.select(estimator, options)
    fastest = min(estimator(backend, rows).seconds for backend in selection.backends)
    if selection.nbytes <= room and fastest < estimator(DENSE, rows).seconds:
        with unwatched():
            source = Source(DenseMatrix(row_major(packed.readable().T), owned=True), may_time=False)
            made = PlannedWeight(source, estimator, selection, options)
        if made.nbytes <= room:
            made.options = packed.options
            made.transpose_of, packed.transpose = weakref.ref(packed), made
            return made
    remember(packed.declined, (rows, trains), True)
    return None


def pattern_if_it_pays(packed: PlannedWeight, rows: int) -> Pattern | None:
    """The pattern, for the weight's gradient from this many rows, or None if dense is better."""
    if not runs_sparse_floats(packed):
        return None
    estimator = packed.current_estimator()
    problem = estimator.problem
    sampling = estimator.priced([(SAMPLING, weight_gradient.work(problem, rows))])
    pays = sampling.seconds < estimator(DENSE, rows).seconds
    return pattern(packed) if pays and not too_large(problem) else None


def runs_sparse_floats(packed: PlannedWeight) -> bool:
    """Whether it is on the CPU, in floats, and has no dense layout, which could be written to."""
    problem = packed.estimator.problem
    is_sparse = not any(layout.is_dense for layout in packed.selection.layouts)
    return is_sparse and problem.hardware == "cpu" and not problem.quantize and problem.weights > 0
