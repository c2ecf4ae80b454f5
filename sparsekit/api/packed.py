"""The public face of the weight that `prepare` returns."""

import dataclasses
import math
import sys
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
from torch import Tensor

from ..backends.matmul import MATMUL
from ..backends.registry import NUMBA_CSR
from ..errors import InvalidTypeError, ShapeError
from ..host import devices
from ..host.concurrency import cached_property
from ..host.modes import is_watched, uncompiled, unwatched
from ..migrations import renamed
from ..ops import handles, operands
from ..ops.packing import pack
from ..ops.planned import PlannedWeight
from ..ops.sparse.entries import Entries
from ..ops.sparse.listing import Listing, check_order, private_pattern
from ..options import Options
from ..planning.planner import Plan
from ..weights import pickling
from ..weights.matrix import (
    FLOATS,
    Matrix,
    as_matrix,
    as_tensor,
    dtype_name,
    format_of,
)
from ..weights.memory import check_memory, is_plain
from ..weights.structure import Structure
from . import compiled, products, torch_functions
from .prepared import Prepared

if TYPE_CHECKING:
    from scipy.sparse.linalg import LinearOperator


class PackedWeight:
    """A private, read-only copy of a weight, in the layouts that run it fastest.

    Make one with `prepare`. Multiply by it with `@`, `linear`, `matmul` or torch's own products, or
    give it to scipy's iterative solvers.
    """

    __array_ufunc__ = None  # so that `array @ packed` comes here
    __array_priority__ = 100
    ndim = 2

    def __init__(self, prepared: Prepared, handle: Tensor | None = None) -> None:
        """A prepared weight as it is. `_view` makes its transposes, and those with other values."""
        self._prepared, self._is_transposed = prepared, False
        self._values: Tensor | None = None  # one for each stored entry, in CSR order
        self.shape: tuple[int, int] = prepared.shape
        self.device: torch.device = prepared.device
        self._dtype: torch.dtype = prepared.dtype
        self._is_integer = prepared.listing.is_integer
        self._handle = _handle_to(prepared) if handle is None else handle

    def _view(self, values: Tensor | None, is_transposed: bool) -> "PackedWeight":
        """It does no work, so that a compiled function can make one."""
        view = (PackedWeight if values is None else _Revalued)(self._prepared, self._handle)
        view._values, view._is_transposed = values, is_transposed
        view.shape = (view.shape[1], view.shape[0]) if is_transposed else view.shape
        if values is not None:
            view._dtype, view._is_integer = values.dtype, False
        return view

    @cached_property
    def _operand(self) -> products.Own:
        return compiled.operand(self._prepared, self._values, self._is_transposed)

    @cached_property
    def _oriented(self) -> Prepared:
        """The prepared weight that has its shape."""
        return self._prepared.transposed() if self._is_transposed else self._prepared

    @property
    def _planned(self) -> PlannedWeight:
        return self._oriented.planned

    @property
    def dtype(self) -> Any:
        """A torch dtype. scipy's solvers, which understand only NumPy's, are given one of those."""
        if not torch.compiler.is_compiling():  # noqa: SIM102
            if sys._getframe(1).f_globals.get("__name__", "").startswith("scipy."):
                return self._numpy_dtype()
        return self._dtype

    def _numpy_dtype(self) -> np.dtype:
        return products.numpy_dtype(torch.float64 if self._is_integer else self._dtype)

    @property
    def structure(self) -> Structure:
        return self._planned.structure

    @property
    def nbytes(self) -> int:
        """All the storage that it holds, with its transpose once that has been needed."""
        return self._oriented.nbytes

    @property
    def T(self) -> "PackedWeight":
        """The transpose. It is packed when it is first needed, and kept."""
        if torch.compiler.is_compiling() or self._is_transposed or self._values is not None:
            return self._view(self._values, not self._is_transposed)
        return self._transpose

    @cached_property
    def _transpose(self) -> "PackedWeight":
        return PackedWeight(self._prepared.transposed())

    def plan(self, rows: int) -> Plan:
        """How a product with this many rows runs, at torch's present thread count.

        For a weight that arrived sparse, that is `self @ b`, where b has this many columns.
        """
        planned = self._planned
        return planned.plan(rows, MATMUL if planned.is_matrix else None)

    def to_dense(self) -> Tensor:
        """A new tensor, equal to the weight that was packed."""
        return self._planned.to_dense()

    @uncompiled
    def to(self, *args: Any, **kwargs: Any) -> "PackedWeight":
        """The weight on another device or in another dtype, which are given as to `Tensor.to`.

        It is planned and packed again, with the same options. If neither changes, it is returned.
        """
        with unwatched():
            like = torch.empty(0, dtype=self._dtype, device=self.device).to(*args, **kwargs)
        format_of(like.dtype)
        device = devices.resolved(like.device)
        if (device, like.dtype) == (self.device, self._dtype):
            return self
        if self._values is None:
            return PackedWeight(self._oriented.to(device, like.dtype))
        whole = self if device == self.device else PackedWeight(self._prepared.pattern_on(device))
        return whole._view(self._values.to(like), self._is_transposed)

    def with_values(self, values: Tensor | np.ndarray) -> "PackedWeight":
        """The same pattern, with a copy of these values. They get their gradient from its products.

        Args:
            values: One for each stored entry, zeros included. For a matrix that arrived in CSR,
                they are in the order of its own values. For any other, repeated entries count
                once, and the order is by row and then by column. One for each non-zero, in that
                order, also fits.
        """
        if self._is_transposed:
            return self._as_its_own().with_values(values)
        if isinstance(values, np.ndarray):
            values = as_tensor(values)
        if not isinstance(values, Tensor) or values.layout is not torch.strided:
            raise InvalidTypeError(f"values is a {type(values).__name__}; pass a dense vector")
        prepared, slots = self._prepared, self._prepared.slots
        count = prepared.stored if slots is None else len(slots)
        if values.ndim != 1 or len(values) not in (count, prepared.nonzeros):
            raise ShapeError(
                f"values has shape {tuple(values.shape)}; give a vector of {count}, one for each "
                "stored entry. Repeated entries count once, except in CSR, and int8 keeps no zeros."
            )
        if not (values.is_floating_point() or values.is_complex()):
            values = values.to(self._dtype)
        format_of(values.dtype)
        operands.check_device("values", values, self.device)
        if not torch.compiler.is_compiling() and is_plain(values) and not is_watched():
            check_memory("values", values)
            if len(values) == count:
                check_order(values, prepared.sample)
        slots = slots if len(values) == count else prepared.places
        if slots is None:
            return self._view(values.clone(), False)
        return self._view(values.new_zeros(prepared.stored).index_add(0, slots, values), False)

    @uncompiled
    def _as_its_own(self) -> "PackedWeight":
        """A transposed view's pattern, as a weight that is not one."""
        return PackedWeight(self._oriented)

    def as_linear_operator(self) -> "LinearOperator":
        """An operator for `scipy.sparse.linalg`. Its adjoint packs the transpose at first use."""
        from scipy.sparse.linalg import LinearOperator  # late, since it is slow to import

        return LinearOperator(
            self.shape,
            self.matvec,
            self.rmatvec,
            self.__matmul__,
            self._numpy_dtype(),
            self.rmatmat,
        )

    def matvec(self, b: np.ndarray) -> np.ndarray:
        """`self @ b`, as scipy asks for it: of a vector or a column, or from 1.18 on, of rows."""
        is_stack = b.ndim > 1 and b.shape[-1] == self.shape[1]
        return (self @ b.mT).mT if is_stack else self @ b

    def rmatvec(self, b: np.ndarray) -> np.ndarray:
        return self.T.matvec(b)

    def rmatmat(self, b: np.ndarray) -> np.ndarray:
        return self.T @ b

    def __matmul__(self, b: Any) -> Any:
        if not torch.compiler.is_compiling():
            if self._is_integer or isinstance(b, PackedWeight):
                return _matmul(self, b)
            return products.matmul(self._operand, b)
        if not compiled.takes(b):
            return _matmul(self, b)
        operands.check_inner_sizes(self.shape, b.shape)
        if b.ndim == 1:
            return self._product("sum", b[:, None])[:, 0]
        y = self._product("sum", b.movedim(-2, 0).flatten(1))
        return y.view(self.shape[0], *b.shape[:-2], b.shape[-1]).movedim(0, -2).contiguous()

    def __rmatmul__(self, a: Any) -> Any:
        return self.T._linear(a, None) if compiled.takes(a) else _matmul(a, self)

    def _linear(self, x: Tensor, bias: Tensor | None) -> Tensor:
        if not torch.compiler.is_compiling():
            return products.linear(x, operand_of(self, x), bias)
        if not compiled.takes(x):
            return _uncompiled_linear(self, x, bias)
        operands.check_width(x, self)
        y = self._product("linear", x.reshape(math.prod(x.shape[:-1]), self.shape[1]))
        y = y.view(*x.shape[:-1], self.shape[0])
        if bias is None:
            return y
        operands.check_bias(bias, y.shape)
        if operands.autocast_dtype(self) is None:
            operands.check_kind("the bias", bias, y)
        return y + bias.to(y.dtype)

    def _product(self, kind: str, b: Tensor) -> Tensor:
        """One of `compiled`'s kinds of product, with a matrix whose shape fits."""
        if dtype := operands.autocast_dtype(self):
            b = operands.autocast_operands(b, None, self)[0]
        if self._is_integer and b.dtype in FLOATS:
            operands.check_device("b", b, self.device)
        else:
            operands.check_kind("b", b, self)
        matrix = self._values, self._is_transposed, kind
        if compiled.takes(b):
            y = compiled.PRODUCT(self._handle, *matrix, b, self.shape[0])
        else:
            y = _uncompiled_product(self._prepared, *matrix, b)
        return y if dtype is None else y.to(dtype)

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return torch_functions.call(func, args, kwargs or {})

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
        facts = dataclasses.asdict(planned.options), planned.structure.layout
        return _unpickle, (state, *facts, pickling.checksum(state), self._oriented.listing.state())


class _Revalued(PackedWeight):
    """What `with_values` returns. It runs on the shared pattern, with nothing planned or packed."""

    _operand: Entries
    _values: Tensor

    @cached_property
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

    def to_dense(self) -> torch.Tensor:
        values = self._operand.values
        return values.new_zeros(self.shape).index_put(self._operand.pattern.coordinates(), values)

    def __deepcopy__(self, memo: dict[int, Any]) -> PackedWeight:
        return self._view(self._values.detach(), self._is_transposed)

    def __reduce__(self) -> tuple[Any, ...]:
        pattern, slots = self._prepared.pattern, self._prepared.slots
        arrays = (
            each.detach().clone() for each in (pattern.offsets, pattern.indices, self._values)
        )
        return _unpickle_revalued, (*arrays, self.shape, self._is_transposed, slots)


def public(planned: PlannedWeight, listing: Listing | None = None) -> PackedWeight:
    return PackedWeight(Prepared(planned, listing or Listing()))


def listing_behind(packed: PackedWeight) -> Listing:
    """The listing for a copy of it that is packed afresh."""
    prepared = packed._oriented
    if packed._values is None:
        return prepared.listing
    return Listing(prepared.pattern, prepared.slots)


def operand_of(operand: Any, other: Any = None) -> Any:
    """What products take in place of a prepared weight, beside another operand.

    Anything else is returned as it is.
    """
    if not isinstance(operand, PackedWeight):
        return operand
    if not operand._is_integer:
        return operand._operand
    dtype = getattr(other, "dtype", np.float64)
    if not isinstance(dtype, torch.dtype):
        dtype = torch.float32 if dtype in (np.float16, np.float32) else torch.float64
    return operand._oriented.suited_to(dtype).planned


@uncompiled
def _matmul(a: Any, b: Any) -> Any:
    return products.matmul(operand_of(a, b), operand_of(b, a))


def _handle_to(prepared: Prepared) -> Tensor:
    with unwatched():
        return handles.to(prepared)


_uncompiled_linear = uncompiled(PackedWeight._linear)
_uncompiled_product = uncompiled(compiled.product)


def _unpickle(
    state: pickling.State,
    options: dict[str, Any],
    layout: str = "",
    checksum: int | None = None,
    listing: dict[str, Any] | None = None,
) -> PackedWeight:
    """Pack a pickled weight again. Released pickles call this, with fewer arguments."""
    pickling.check_loaded(state, checksum)
    with unwatched():
        matrix = state if isinstance(state, Matrix) else as_matrix(state)
        matrix.layout = layout or matrix.layout
        planned = pack(matrix, Options(**renamed(options)))
        return public(planned, Listing.from_state(listing, planned.device) if listing else None)


def _unpickle_revalued(
    offsets: Tensor,
    indices: Tensor,
    values: Tensor,
    shape: tuple[int, int],
    by_column: bool,
    slots: Tensor | None = None,
) -> PackedWeight:
    """Released pickles call this, with fewer arguments."""
    pattern = private_pattern(offsets, indices, shape[::-1] if by_column else shape)
    revalued = PackedWeight(Prepared(None, Listing(pattern))).with_values(values)._values
    return PackedWeight(Prepared(None, Listing(pattern, slots)))._view(revalued, by_column)
