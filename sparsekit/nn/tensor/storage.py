"""A layer's weight: packed, or lent out as a dense buffer, and never stale.

Writes through `weight.data` or a view leave no trace that could be checked at the next call. So
whoever might write is lent a real dense buffer, and the packed copy is dropped. The layer runs on
that buffer for as long as anything else can reach it, and then packs it again.

A quantised layer must give the same answers meanwhile. So it keeps its codes, and runs on them for
as long as the buffer has their values. A frozen one is packed for good.
"""

import dataclasses
import weakref
from collections.abc import Callable, MutableMapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from ...errors import InvalidValueError
from ...host import devices
from ...host.concurrency import Lock
from ...host.modes import uncompiled, unwatched
from ...host.torch_private import shortcuts
from ...ops.packing import pack, rounded_or_warn, unanalysed
from ...ops.planned import PlannedWeight
from ...ops.transposes import repays_refilling, runs_sparse_floats
from ...options import Options, Use
from ...weights.filters import Filter, flattened
from ...weights.formats.quantized import QuantizedMatrix, unless_erasing
from ...weights.matrix import DenseMatrix, Matrix, row_major_copy
from ...weights.memory import check_memory, has_memory, is_plain
from ..frozen.flat import Flat, flatten
from ..frozen.read_only import ReadOnly
from . import aliases
from .pattern import PatternWatch


@dataclass
class _Loan:
    buffer: Tensor  # in the layer's own order; only aliases of it are handed out
    is_foreign: bool  # it may have users that cannot be counted, so it is never packed unasked
    is_assigned: bool = False  # it came from the caller, who may want its values as they are
    plan: PlannedWeight | None = None  # what runs meanwhile: on the buffer, or on `codes`
    before: PlannedWeight | None = None  # kept for `keep_pattern`, to take the new values
    was_dense: bool = False  # it was held in dense layouts alone
    codes: QuantizedMatrix | None = None  # what it was last rounded to, or unpacked from
    has_run: bool = False  # with gradients, since it was last handed out

    @property
    def may_be_rounded(self) -> bool:
        """Whether the buffer is the layer's alone to write to."""
        return not (self.is_foreign or self.is_assigned or aliases.is_in_shared_memory(self.buffer))


class Shelf:
    """Where a buffer waits between an optimiser's steps, so that it need not be unpacked again.

    Only the optimiser keeps it alive. Nothing else can reach the buffer, so it cannot go stale.
    """

    held: tuple[PlannedWeight, Tensor] | None = None  # what was packed from the buffer, and that


class WeightStorage:
    """Holds the values: in `planned`, which is (out, in); in a loan; or as unpickled codes.

    Each change of state takes effect with one assignment to `planned`. A fork or Ctrl-C at any
    moment therefore leaves either the old state or the new one.
    """

    def __init__(
        self,
        held: Tensor | QuantizedMatrix | PlannedWeight,
        options: Options,
        use: Use,
        watch: PatternWatch,
        is_foreign: bool = False,
        is_assigned: bool = True,
    ) -> None:
        """Start out packed, or with a loan of the very memory of the tensor `held`.

        Codes are not read until they are needed, since unpickling may not have filled them yet.
        """
        if options.frozen and not isinstance(held, PlannedWeight):
            with unwatched():
                matrix = held if isinstance(held, Matrix) else matrix_for(held.detach(), use)
                held = pack(matrix, options)
        if isinstance(held, PlannedWeight) and options.quantize and not held.options.quantize:
            options = held.options
        self.options, self.use = options, use._replace(keep_pattern=options.keep_pattern)
        self.watch, self.lock = watch, Lock()
        self.planned: PlannedWeight | None = None
        self.flat: Flat | None = None  # if it is frozen
        # The layers that hold `flat`, each with a weak reference to its weight: `swap_tensors`
        # refuses a tensor that has one.
        self.followers: MutableMapping[Any, object] = weakref.WeakKeyDictionary()
        self._loan: _Loan | None = None
        self._shelf: Callable[[], Shelf | None] = lambda: None
        self._unread = held if isinstance(held, QuantizedMatrix) else None
        self.shape: tuple[int, ...] = tuple(held.shape)
        if isinstance(held, Tensor):
            self.filter = Filter.of(held, use.stride) if use.stride else None
            with unwatched():
                self._loan = _Loan(held.data, is_foreign, is_assigned)
        else:
            self.filter, self.shape = held.filter, self.shape[:: -1 if use.transposed else 1]
            self.shape = self.filter.weight_shape(self.shape) if self.filter else self.shape
        if isinstance(held, PlannedWeight):
            self.planned = held
            watch.note(held)
            self.flat = flatten(held) if options.frozen else None

    @property
    def is_channels_last(self) -> bool:
        return self.filter is not None and self.filter.is_channels_last

    @property
    def nbytes(self) -> int:
        with self.lock.current:
            if self.planned is not None:
                return self.planned.nbytes
            loan = self._lent()
            held = [
                loan.buffer,
                loan.before,
                *([loan.codes.dense_codes, loan.plan] if loan.codes else []),
            ]
            return sum(each.nbytes for each in held if each is not None)

    @property
    def is_shared(self) -> bool:
        """What `Tensor.is_shared` would say."""
        with self.lock.current:
            return self.planned is None and self._lent().buffer.is_shared()

    @property
    def is_borrowed(self) -> bool:
        """Whether another process, or an alias in this one, is known to reach the buffer."""
        with self.lock.current:
            if self.planned is not None:
                return False
            loan = self._lent()
            if aliases.is_in_shared_memory(loan.buffer):
                return True
            return not loan.is_foreign and shortcuts.has_aliases(loan.buffer) is True

    def has_lent(self, tensor: Tensor) -> bool:
        """Whether a plain tensor is a view of the buffer."""
        loan = self._loan
        return loan is not None and aliases.share_storage(tensor, loan.buffer)

    @uncompiled
    def read(self) -> Tensor:
        """The values, for an operation that neither writes to them nor keeps them."""
        with self.lock.current, unwatched():
            if self.planned is None:
                check_memory("the weight", self._lent().buffer)
                values = self._as_it_runs(self._lent())
                if values is None:
                    return self._lent().buffer.detach()
            else:
                values = self._as_stored(self.planned.readable())
            return values.detach()

    def codes(self) -> QuantizedMatrix | None:
        """Its codes and scales as (out, in), if it is quantised and has not been written to."""
        with self.lock.current, unwatched():
            if self.planned is not None:
                codes = self.planned.to_matrix() if self.planned.options.quantize else None
                return codes if isinstance(codes, QuantizedMatrix) else None
            return self._unread if self._loan is None else self._unchanged_codes(self._loan)

    @uncompiled
    def lend(self, unpacked: Tensor | None = None) -> Tensor:
        """An alias of the dense buffer, which may be written to at any time.

        `unpacked` is what `read` returned, if a view of that has already been made. A frozen weight
        lends nothing, and gives values that refuse writes.
        """
        if self.options.frozen:
            with unwatched():
                return ReadOnly(self.surrender())  # a copy, since `other.data = it` is unguarded
        with self.lock.current, unwatched():
            if self.planned is not None:
                buffer = self.shelved(self.planned) if unpacked is None else unpacked
                if shelf := self._shelf():
                    shelf.held = None
                codes = self.codes()
                if buffer is None:
                    buffer = self._as_stored(codes.to_dense()) if codes else self.read()
                is_kept = self.options.keep_pattern and runs_sparse_floats(self.planned)
                before = self.planned if is_kept else None
                # Only packing notices that a mask's zeros have been filled.
                is_masked = self.watch.had_mask and self.watch.density != 1
                was_dense = self.planned.selection.is_dense and not is_masked
                self._loan = _Loan(
                    buffer.data, False, before=before, was_dense=was_dense, codes=codes
                )
                self.planned = None
            self._lent().has_run = False
            return self._lent().buffer.detach()

    def surrender(self) -> Tensor:
        """The values, for an owner who may write to them. For a frozen weight, that is a copy."""
        with unwatched():
            if self.flat is None:
                return self.lend().data
            values = self.read()
            return values.clone() if aliases.share_storage(values, self.flat.data) else values

    @uncompiled
    def successor(self, buffer: Tensor) -> "WeightStorage":
        """The storage for `weight.data = buffer`."""
        with self.lock.current:
            is_foreign, is_assigned = aliases.is_foreign(buffer), True
            # `weight.data += delta` assigns our own buffer, whose users can still be counted.
            if self.planned is None and aliases.share_storage(buffer, self._lent().buffer):
                is_foreign, is_assigned = self._lent().is_foreign, self._lent().is_assigned
        overlaps_itself = 0 in buffer.stride() and buffer.numel() > 1
        is_foreign = is_foreign or overlaps_itself
        watch, held = dataclasses.replace(self.watch), buffer.detach()
        codes = self.codes() if buffer.shape == self.shape else None
        if codes is not None:  # a move to another device or memory format keeps them
            codes = codes.to(buffer.device)
            codes.filter = Filter.of(buffer, self.use.stride) if self.use.stride else None
            if self.options.frozen and codes.has_values(self._as_matrix(held)):
                return WeightStorage(codes, self.options, self.use, watch)
        storage = WeightStorage(buffer, self.options, self.use, watch, is_foreign, is_assigned)
        if storage._loan is not None:
            storage._loan.codes = codes
        return storage

    @uncompiled
    def settle(self, may_pack: bool = True) -> PlannedWeight:
        """Pack the buffer if nothing else can reach it, and return the plan for its values."""
        with self.lock.current:
            if self.planned is not None:
                return self.planned
            if self._loan is None:
                return self.pack(owned=True, may_time=False)
            loan = self._loan
            # A CUDA graph goes on reading the buffer, so that must then never be packed away.
            loan.is_foreign = loan.is_foreign or devices.is_capturing(loan.buffer.device)
            with unwatched():
                check_memory("the weight", loan.buffer)
                if may_pack and not (loan.is_foreign or aliases.may_be_aliased(loan.buffer)):
                    planned = self.pack(owned=True, may_time=False)  # this may be a forward call
                    if (shelf := self._shelf()) and runs_sparse_floats(planned):
                        shelf.held = planned, loan.buffer
                    return planned
                if self.options.quantize and (rounded := self._rounded(loan)):
                    return rounded
                if self.use.transposed:  # not kept, since its view would count as a borrower
                    return unanalysed(loan.buffer.T, self.options)
                loan.plan = loan.plan or unanalysed(loan.buffer, self.options, self.filter)
                return loan.plan

    def repays_packing(self, x: Any) -> bool:
        """Whether to pack a lent weight for a call with gradients.

        An optimiser borrows it again after each. If none has, later calls will repay the packing.
        """
        loan, options = self._loan, self.options
        if loan is None or options.quantize or options.backend is not None:
            return True
        had_run, loan.has_run = loan.has_run, True
        if had_run:
            return True
        if (before := loan.before) is None or not is_plain(x):
            return not loan.was_dense
        rows = x.numel() * (before.filter.taps if before.filter else 1) // max(before.shape[1], 1)
        return repays_refilling(before, rows)

    def run(self, product: Callable[[PlannedWeight], Tensor], may_pack: bool = True) -> Tensor:
        """Call a product with the plan for the present values."""
        if (planned := self.planned) is None:
            with self.lock.current:
                # Two calls at once on a buffer would take each other's views for borrowers.
                if (planned := self.settle(may_pack)) is not self.planned:
                    return product(planned)
        return product(planned)

    def pack(self, owned: bool, may_time: bool = True) -> PlannedWeight:
        """Pack the buffer and let go of it. If that fails, the buffer stays."""
        with self.lock.current, unwatched():
            if self.planned is None:
                planned = self._refilled() or pack(
                    self.codes() or matrix_for(self._lent().buffer, self.use, owned),
                    self.options,
                    may_time,
                )
                if self.options.quantize and not planned.options.quantize:
                    self.options = planned.options
                self.planned, self._loan, self._unread = planned, None, None
                self.watch.compare(self.planned)
            return self.planned

    def new_shelf(self) -> Shelf:
        """From now on, the buffer is kept when it is packed, for as long as the result is."""
        shelf = Shelf()
        self._shelf = weakref.ref(shelf)
        return shelf

    def shelved(self, planned: PlannedWeight) -> Tensor | None:
        """The buffer that this was packed from, if it is on the shelf. It is only to be read."""
        held = shelf.held if (shelf := self._shelf()) else None
        return held[1] if held and held[0] is planned else None

    def take_options(self, other: "WeightStorage") -> None:
        """Use another's options from the next packing on."""
        with self.lock.current:
            self.options, self.use = other.options, other.use
            if self.planned is None:
                loan = self._lent()
                loan.plan, loan.before, loan.codes = None, None, self._unchanged_codes(loan)

    def take_values(self, other: "WeightStorage", is_newly_rounded: bool) -> None:
        """Take the values of a packed storage that has the same shape, dtype and device.

        Borrowers see them too, unless that would take their floats from them.
        """
        assert other.planned is not None
        with self.lock.current, unwatched():
            if self.is_borrowed and not is_newly_rounded:
                self.lend().copy_(other.read())
            else:
                self.planned, self.filter = other.planned, other.filter
                self._loan = None
            self.watch.note(other.planned)

    def _refilled(self) -> PlannedWeight | None:
        if self._loan is None or self._loan.before is None:
            return None
        check_memory("the weight", self._loan.buffer)
        return self._loan.before.refilled(self._as_matrix(self._loan.buffer))

    def _unchanged_codes(self, loan: _Loan) -> QuantizedMatrix | None:
        if loan.codes is None or loan.codes.format.name != self.options.quantize:
            return None
        is_same = has_memory(loan.buffer) and loan.codes.has_values(self._as_matrix(loan.buffer))
        return loan.codes if is_same else None

    def _rounded(self, loan: _Loan) -> PlannedWeight | None:
        """The plan for a lent buffer's codes. If it was written to, it is rounded if it may be.

        If that would erase the write, the weight stays in floats from now on, and has no such plan.
        """
        if (codes := self._unchanged_codes(loan)) is None:
            matrix, self.options = rounded_or_warn(matrix_for(loan.buffer, self.use), self.options)
            if not isinstance(matrix, QuantizedMatrix):
                loan.plan = loan.codes = None
                return None
            codes = matrix
            if loan.codes is None or not loan.codes.has_codes_of(codes):
                loan.plan, loan.codes = None, codes
            if loan.may_be_rounded and not codes.has_values(self._as_matrix(loan.buffer)):
                with torch.inference_mode(loan.buffer.is_inference()):
                    # As `.data`, since autograd saw the write.
                    loan.buffer.data.copy_(self._as_stored(codes.to_dense()))
        loan.plan = loan.plan or pack(codes, self.options, may_time=False)
        return loan.plan

    def _as_it_runs(self, loan: _Loan) -> Tensor | None:
        """The rounded values of a buffer that has run quantised, and that is not ours to round."""
        if not (loan.codes and loan.plan) or loan.may_be_rounded or self._unchanged_codes(loan):
            return None
        try:
            matrix, erased = unless_erasing(
                matrix_for(loan.buffer, self.use), self.options.quantize
            )
        except InvalidValueError:  # it is not finite, which the next call will say
            return None
        return None if erased else self._as_stored(matrix.to_dense())

    def _as_matrix(self, values: Tensor) -> Tensor:
        """Values in the layer's own shape as (out, in), to be read."""
        return flattened(values) if self.filter else self.use.orient(values)

    def _as_stored(self, matrix: Tensor) -> Tensor:
        """A matrix in the layer's own shape and order, without a copy if it is so already."""
        if self.filter:
            return self.filter.as_weight(matrix)
        values = self.use.orient(matrix)
        return values if values.is_contiguous() else row_major_copy(values)

    def _lent(self) -> _Loan:
        if self._loan is None:
            assert self._unread is not None
            with unwatched():
                buffer = self._as_stored(self._unread.to_dense())
            self._loan, self._unread = _Loan(buffer, False, codes=self._unread), None
        return self._loan


def matrix_for(values: Tensor, use: Use, owned: bool = False) -> DenseMatrix:
    """A layer's values as (out, in)."""
    if use.stride:
        matrix = DenseMatrix(flattened(values), owned=True)
        matrix.filter = Filter.of(values, use.stride)
        return matrix
    if use.transposed:
        return DenseMatrix(row_major_copy(values.T), owned=True)
    return DenseMatrix(values, owned)
