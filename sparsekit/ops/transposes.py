"""What a planned weight makes when it is first asked: its transpose, and its pattern for gradients.

A sparse matrix always may. A layer's weight is given them for its gradients only where they are
predicted to pay. If it is frozen, that is also only within its memory budget. One that trains has a
dense gradient and an optimiser's state already, so its transpose gets a budget of its own.
"""

import dataclasses
import weakref

from ..backends.csr_counting import SAMPLING
from ..backends.registry import DENSE
from ..backends.source import Source
from ..backends.torch_csr import too_large
from ..backends.transposing import row_major
from ..errors import UnsupportedError
from ..host.modes import uncompiled, unwatched
from ..options import Options
from ..planning import planner
from ..planning.analysis import estimator_for
from ..weights.matrix import DenseMatrix, as_matrix
from ..weights.spread import EVEN
from ..weights.structure import supposed_transpose
from .packing import pack
from .planned import PlannedWeight, remember
from .sparse import weight_gradient
from .sparse.pattern import Pattern

# Refilling a weight and its transpose costs this, and a dense product with these rows. From Zen 5.
REFILL_SECONDS, REFILL_ROWS = 3e-4, 64


@uncompiled
def transposed(planned: PlannedWeight) -> PlannedWeight:
    """The transpose, packed with the same options. That of an int8 weight is not rounded again."""
    if known := _known_transpose(planned):
        return known
    with unwatched():
        matrix = as_matrix(planned.to_tensor().t())
        matrix.layout = planned.structure.layout
        options = dataclasses.replace(planned.options, quantize=None)
        try:
            made = pack(matrix, options, may_time=False)
        except UnsupportedError:  # the transpose of a 2:4 weight is not 2:4, say
            made = pack(matrix, dataclasses.replace(options, backend=None), may_time=False)
    made.with_zeros = planned.with_zeros and planned.with_zeros.T
    made.transpose_of, planned.transpose = weakref.ref(planned), made
    return made


def _known_transpose(planned: PlannedWeight) -> PlannedWeight | None:
    return planned.transpose or (planned.transpose_of() if planned.transpose_of else None)


def transposed_if_it_pays(planned: PlannedWeight, rows: int, trains: bool) -> PlannedWeight | None:
    """The transpose, for the gradient of this many rows of x, or None if dense is better."""
    if known := _known_transpose(planned):
        return known
    if not runs_sparse_floats(planned) or (rows, trains) in planned.declined:
        return None
    problem = planned.current_estimator().problem
    structure = supposed_transpose(problem.structure)
    estimator = estimator_for(dataclasses.replace(problem, structure=structure, spread=EVEN))
    room = planned.options.memory_budget * problem.dense_bytes - (0 if trains else planned.nbytes)
    options = Options((rows,), memory_budget=max(room, 1) / problem.dense_bytes)
    selection = planner.select(estimator, options)
    fastest = min(estimator(backend, rows).seconds for backend in selection.backends)
    if selection.nbytes <= room and fastest < estimator(DENSE, rows).seconds:
        with unwatched():
            source = Source(
                DenseMatrix(row_major(planned.readable().T), owned=True), may_time=False
            )
            made = PlannedWeight(source, estimator, selection, options)
        if made.nbytes <= room:
            made.options = planned.options
            made.transpose_of, planned.transpose = weakref.ref(planned), made
            return made
    remember(planned.declined, (rows, trains), True)
    return None


def pattern_if_it_pays(planned: PlannedWeight, rows: int) -> Pattern | None:
    """The pattern, for the weight's gradient from this many rows, or None if dense is better."""
    if not runs_sparse_floats(planned):
        return None
    estimator = planned.current_estimator()
    problem = estimator.problem
    sampling = estimator.priced([(SAMPLING, weight_gradient.work(problem, rows))])
    pays = sampling.seconds < estimator(DENSE, rows).seconds
    return planned.csr_pattern() if pays and not too_large(problem) else None


def repays_refilling(planned: PlannedWeight, rows: int) -> bool:
    """Whether a training step on this many rows saves more than new values take to pack."""
    if (repays := planned.repaying.get(rows)) is None:
        estimator, count = planned.current_estimator(), max(rows, 1)
        saved = estimator(DENSE, count).seconds - planned.plan(count).seconds
        packing = estimator(DENSE, REFILL_ROWS).seconds + REFILL_SECONDS
        remember(planned.repaying, rows, repays := not 2 * saved < packing)
    return repays


def runs_sparse_floats(planned: PlannedWeight) -> bool:
    """Whether it is on the CPU, in floats, and has no dense layout, which could be written to."""
    problem = planned.estimator.problem
    is_sparse = not any(layout.is_dense for layout in planned.selection.layouts)
    return is_sparse and problem.hardware == "cpu" and not problem.quantize and problem.weights > 0
