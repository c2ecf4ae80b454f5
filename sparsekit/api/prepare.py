"""`prepare`, and the public face of the weight that it returns."""

import dataclasses
import functools
from typing import TYPE_CHECKING, Any, Unpack

import numpy as np
import torch

from ..backends.matmul import MATMUL
from ..backends.registry import NUMBA_CSR
from ..errors import InvalidTypeError, ShapeError
from ..host.modes import is_watched, uncompiled, unwatched
from ..migrations import renamed
from ..ops import transposes
from ..ops.operands import check_kind
from ..ops.packing import pack
from ..ops.planned import PlannedWeight
from ..ops.sparse.entries import Entries
from ..ops.sparse.pattern import Pattern
from ..options import Options, WeightArguments, checked, takes_options
from ..planning.planner import Plan
from ..weights import pickling
from ..weights.matrix import Matrix, Weight, as_matrix, as_tensor, dtype_name, format_of
from ..weights.memory import check_memory, is_plain
from ..weights.structure import Structure
from . import products

if TYPE_CHECKING:
    from scipy.sparse.linalg import LinearOperator


class PackedWeight:
    """A private, read-only copy of a weight, in the layouts that run it fastest.

    Make one with `prepare`. Multiply by it with `@`, `linear` or `matmul`.
    """

    __array_ufunc__ = None  # so that `array @ packed` comes here
    __array_priority__ = 100

    def __init__(self, operand: products.Own) -> None:
        self._operand = operand
        self.shape: tuple[int, int] = operand.shape
        self.dtype: torch.dtype = operand.dtype
        self.device: torch.device = operand.device

    @property
    def _planned(self) -> PlannedWeight:
        assert isinstance(self._operand, PlannedWeight)
        return self._operand

    @property
    def structure(self) -> Structure:
        return self._planned.structure

    @property
    def nbytes(self) -> int:
        """All the storage that it holds, with its transpose once that has been needed."""
        return self._planned.nbytes

    @property
    def T(self) -> "PackedWeight":
        """The transpose. It is packed when it is first needed, and kept."""
        return PackedWeight(transposes.transposed(self._planned))

    def plan(self, rows: int) -> Plan:
        """How a product with this many rows runs, at torch's present thread count.

        For a weight that arrived sparse, that is `self @ b`, where b has this many columns.
        """
        planned = self._planned
        return planned.plan(rows, MATMUL if planned.is_matrix else None)

    def to_dense(self) -> torch.Tensor:
        """A new tensor, equal to the weight that was packed."""
        return self._planned.to_dense()

    @uncompiled
    def with_values(self, values: torch.Tensor | np.ndarray) -> "PackedWeight":
        """The same pattern, with a copy of these values. They get their gradient from its products.

        Args:
            values: One for each non-zero, in CSR order: by row, and then by column.
        """
        pattern = self._pattern()
        if isinstance(values, np.ndarray):
            values = as_tensor(values)
        if not isinstance(values, torch.Tensor) or values.layout is not torch.strided:
            raise InvalidTypeError(f"values is a {type(values).__name__}; pass a dense vector")
        if values.shape != pattern.indices.shape:
            raise ShapeError(
                f"values has shape {tuple(values.shape)}; give a vector of {len(pattern.indices)}, "
                "one for each non-zero. `prepare` sums duplicates and drops stored zeros."
            )
        format_of(values.dtype)
        check_kind("values", values, torch.empty(0, dtype=values.dtype, device=self.device))
        if is_plain(values) and not is_watched():
            check_memory("values", values)
        return _Revalued(Entries(pattern, values.clone()))

    def as_linear_operator(self) -> "LinearOperator":
        """An operator for `scipy.sparse.linalg`. Its adjoint packs the transpose at first use."""
        from scipy.sparse.linalg import LinearOperator  # late, since it is slow to import

        def by_vectors(matrix: PackedWeight, b: np.ndarray) -> np.ndarray:
            """scipy passes a vector or a column, and from 1.18 on, a stack of rows too."""
            is_stack = b.ndim > 1 and b.shape[-1] == matrix.shape[1]
            return (matrix @ b.mT).mT if is_stack else matrix @ b

        return LinearOperator(
            self.shape,
            matvec=lambda b: by_vectors(self, b),
            matmat=self.__matmul__,
            rmatvec=lambda b: by_vectors(self.T, b),
            rmatmat=lambda b: self.T @ b,
            dtype=products.numpy_dtype(self.dtype),
        )

    def _pattern(self) -> Pattern:
        return self._planned.csr_pattern()

    def __matmul__(self, b: Any) -> Any:
        return products.matmul(self._operand, operand_of(b))

    def __rmatmul__(self, a: Any) -> Any:
        return products.matmul(a, self._operand)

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
        planned = self._planned
        state: Any = planned.to_matrix() if planned.options.quantize else planned.to_tensor()
        options = dataclasses.asdict(planned.options)
        return _unpickle, (state, options, planned.structure.layout, pickling.checksum(state))


class _Revalued(PackedWeight):
    """What `with_values` returns. It runs on the shared pattern, with nothing planned or packed."""

    _operand: Entries

    @functools.cached_property
    def _planned(self) -> PlannedWeight:
        """A packed copy, made only to describe it."""
        backend = NUMBA_CSR.name if self.device.type == "cpu" else None
        with unwatched():
            planned = pack(as_matrix(self._operand.to_sparse()), Options(backend=backend))
        planned.options = Options()  # nobody asked for that backend, so `prepare` must not keep it
        return planned

    @property
    def nbytes(self) -> int:
        return self._operand.pattern.nbytes + self._operand.values.nbytes

    @property
    def T(self) -> PackedWeight:
        return _Revalued(self._operand.transposed())

    def to_dense(self) -> torch.Tensor:
        values = self._operand.values
        return values.new_zeros(self.shape).index_put(self._operand.pattern.coordinates(), values)

    def _pattern(self) -> Pattern:
        pattern = self._operand.pattern
        return pattern.reordered()[0] if pattern.by_column else pattern

    def __deepcopy__(self, memo: dict[int, Any]) -> PackedWeight:
        return _Revalued(Entries(self._operand.pattern, self._operand.values.detach()))

    def __reduce__(self) -> tuple[Any, ...]:
        pattern = self._operand.pattern
        arrays = pattern.offsets, pattern.indices, self._operand.values.detach()
        return _unpickle_revalued, (
            *(each.clone() for each in arrays),
            self.shape,
            pattern.by_column,
        )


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


def operand_of(operand: Any) -> Any:
    """What products take in place of a prepared weight. Anything else is returned as it is."""
    return operand._operand if isinstance(operand, PackedWeight) else operand


def matrix_of(weight: Weight | PackedWeight) -> Matrix:
    if isinstance(weight, PackedWeight):
        return planned_of(weight).to_matrix()
    return as_matrix(weight)


def _unpickle(
    state: pickling.State, options: dict[str, Any], layout: str = "", checksum: int | None = None
) -> PackedWeight:
    """Pack a pickled weight again. Released pickles call this, with fewer arguments."""
    pickling.check_loaded(state, checksum)
    with unwatched():
        matrix = state if isinstance(state, Matrix) else as_matrix(state)
        matrix.layout = layout or matrix.layout
        return PackedWeight(pack(matrix, Options(**renamed(options))))


def _unpickle_revalued(
    offsets: torch.Tensor,
    indices: torch.Tensor,
    values: torch.Tensor,
    shape: tuple[int, int],
    by_column: bool,
) -> PackedWeight:
    """Released pickles call this."""
    pattern = Pattern(offsets.int().contiguous(), indices.int().contiguous(), shape, by_column)
    pattern.check()
    private = _Revalued(Entries(dataclasses.replace(pattern, is_private=True), values))
    return private.T.with_values(values).T if by_column else private.with_values(values)
