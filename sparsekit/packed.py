"""`prepare`, and the public face of the weight that it returns."""

import dataclasses
from typing import Any, Unpack

import torch

from .host.modes import unwatched
from .options import Options, WeightArguments, checked, takes_options
from .planned import PlannedWeight, pack
from .planning.planner import Plan
from .weights.matrix import Matrix, Weight, as_matrix, dtype_name
from .weights.structure import Structure


class PackedWeight:
    """A private, read-only copy of a weight, in the layouts that run it fastest.

    Make one with `prepare`, and pass it to `linear` or `matmul`.
    """

    def __init__(self, planned: PlannedWeight) -> None:
        self.structure: Structure = planned.structure
        self.shape: tuple[int, int] = planned.shape
        self.dtype: torch.dtype = planned.dtype
        self.device: torch.device = planned.device
        self._planned = planned

    @property
    def nbytes(self) -> int:
        """All the storage that it holds."""
        return self._planned.nbytes

    def plan(self, rows: int) -> Plan:
        """How a product with this many rows runs, at torch's present thread count."""
        return self._planned.plan(rows)

    def to_dense(self) -> torch.Tensor:
        """A new tensor, equal to the weight that was packed."""
        return self._planned.to_dense()

    def __repr__(self) -> str:
        n_out, n_in = self.shape
        plans = map(self.plan, self._planned.options.rows)
        backends = ", ".join(dict.fromkeys(plan.backend for plan in plans))
        facts = f"{dtype_name(self.dtype)}, {self.structure.sparsity:.1%} zeros"
        if quantize := self._planned.options.quantize:
            facts += f", as {quantize}"
        return f"PackedWeight({n_out}x{n_in}, {facts}, {backends}, {self.nbytes:,} bytes)"

    def __deepcopy__(self, memo: dict[int, Any]) -> "PackedWeight":
        return self  # it never changes

    def __reduce__(self) -> tuple[Any, ...]:
        """Pickle the values and the options. Layouts suit one machine, so loading packs again."""
        return _unpickle, (self._planned.to_tensor(), dataclasses.asdict(self._planned.options))


@takes_options
def prepare(weight: Weight | PackedWeight, **options: Unpack[WeightArguments]) -> PackedWeight:
    """Analyse, plan and pack a weight of shape (out, in), for `linear` and `matmul`.

    Args:
        weight: A dense or sparse torch tensor, an ndarray, or a scipy sparse array. It is copied:
            later writes to it are not seen, and it gets no gradient. A weight that is already
            prepared keeps each of its options that is not given.
    """
    given = checked(options, WeightArguments)
    own = planned_of(weight).options if isinstance(weight, PackedWeight) else Options()
    with unwatched():
        return PackedWeight(pack(matrix_of(weight), own.updated(given)))


def planned_of(packed: PackedWeight) -> PlannedWeight:
    """The internal object behind a public one."""
    return packed._planned


def matrix_of(weight: Weight | PackedWeight) -> Matrix:
    if isinstance(weight, PackedWeight):
        return as_matrix(planned_of(weight).to_tensor())
    return as_matrix(weight)


def _unpickle(weight: torch.Tensor, options: dict[str, Any]) -> PackedWeight:
    """Pack a pickled weight again. Released pickles call this."""
    with unwatched():
        return PackedWeight(pack(as_matrix(weight), Options(**options)))
