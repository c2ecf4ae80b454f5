"""`prepare`."""

from typing import Unpack

from ..host.modes import unwatched
from ..ops.packing import pack
from ..ops.planned import PlannedWeight
from ..ops.sparse import raw
from ..ops.sparse.listing import listing_of
from ..options import Options, WeightArguments, checked, takes_options
from ..weights.matrix import Matrix, SparseMatrix, Weight, as_matrix
from .packed import PackedWeight, listing_behind, public


@takes_options
def prepare(weight: Weight | PackedWeight, **options: Unpack[WeightArguments]) -> PackedWeight:
    """Analyse, plan and pack a weight of shape (out, in), for `linear` and `matmul`.

    Args:
        weight: A dense or sparse torch tensor, an ndarray, or a scipy sparse array. It is copied:
            later writes to it are not seen, and it gets no gradient. A sparse matrix of integers or
            booleans suits any floats. A weight that is already prepared keeps each of its options
            that is not given.
    """
    given = checked(options, WeightArguments)
    with unwatched():
        if isinstance(weight, PackedWeight):
            planned = pack(matrix_of(weight), planned_of(weight).options.updated(given))
            return public(planned, listing_behind(weight) if planned.is_matrix else None)
        matrix = as_matrix(floats := raw.in_floats(weight))
        planned = pack(matrix, Options().updated(given))
        if not (planned.is_matrix and isinstance(matrix, SparseMatrix)):
            return public(planned)
        return public(planned, listing_of(floats, matrix, is_integer=floats is not weight))


def planned_of(packed: PackedWeight) -> PlannedWeight:
    """The internal object behind a public one."""
    return packed._planned


def matrix_of(weight: Weight | PackedWeight) -> Matrix:
    if isinstance(weight, PackedWeight):
        return planned_of(weight).to_matrix()
    return as_matrix(weight)
