"""What lies behind a `PackedWeight`, and is shared by those that `with_values` makes of it."""

import dataclasses
from typing import Any

import torch
from torch import Tensor

from ..host.concurrency import cached_property
from ..host.modes import uncompiled, unwatched
from ..ops import transposes
from ..ops.packing import pack
from ..ops.planned import PlannedWeight
from ..ops.sparse.entries import Entries
from ..ops.sparse.listing import Listing, Sample, sample_of
from ..ops.sparse.pattern import Pattern
from ..weights.formats.quantized import QuantizedMatrix
from ..weights.matrix import FLOATS, as_matrix


class Prepared:
    """A planned weight with its listing. One that serves only for other values has no plan."""

    def __init__(self, planned: PlannedWeight | None, listing: Listing) -> None:
        self._planned, self.listing = planned, listing
        if planned is not None:
            planned.with_zeros = listing.pattern
        described: Any = planned or listing.pattern
        self.shape: tuple[int, int] = described.shape
        self.device = described.indices.device if planned is None else planned.device
        self.dtype = torch.float32 if planned is None else planned.dtype
        self.slots = None if listing.is_transposed else listing.slots
        self.nonzeros = -1 if planned is None else planned.structure.nnz
        self.stored = self.nonzeros if listing.pattern is None else len(listing.pattern.indices)
        self.in_other_dtypes: dict[torch.dtype, Prepared] = {}  # if it arrived in integers

    @property
    def planned(self) -> PlannedWeight:
        assert self._planned is not None
        return self._planned

    @property
    def nbytes(self) -> int:
        size = self.planned.nbytes + self.listing.nbytes
        return size + sum(each.nbytes for each in self.in_other_dtypes.values())

    @cached_property
    def pattern(self) -> Pattern:
        """Its stored entries, in CSR."""
        return (self.listing.pattern or self.planned.csr_pattern()).as_csr()

    @cached_property
    def sample(self) -> Sample | None:
        """Some of its values in the order that they arrived in, if that is not by rows."""
        if not self.listing.is_transposed:
            return self.listing.sample
        if self._planned is None or self.device.type != "cpu":
            return None
        with unwatched():
            values = self.entries().values
            return sample_of(self.pattern.T.in_csr(values)[1], values)

    def transposed(self) -> "Prepared":
        planned = self._planned and transposes.transposed(self._planned)
        return Prepared(planned, self.listing.T)

    def entries(self, values: Tensor | None = None) -> Entries:
        """Its stored entries, with its own values or with one for each."""
        return self.planned.kept_entries if values is None else Entries(self.pattern, values)

    @property
    @uncompiled
    def places(self) -> Tensor:
        """Which of its stored entries each non-zero is."""
        return self.pattern.places_of(self.planned.csr_pattern())

    def suited_to(self, dtype: torch.dtype) -> "Prepared":
        """The matrix for an operand of this dtype. One of integers is packed again for each."""
        if not self.listing.is_integer or dtype is self.planned.dtype or dtype not in FLOATS:
            return self
        if dtype not in self.in_other_dtypes:
            self.in_other_dtypes[dtype] = self.to(self.planned.device, dtype)
        return self.in_other_dtypes[dtype]

    def pattern_on(self, device: torch.device) -> "Prepared":
        with unwatched():
            return Prepared(None, Listing(self.pattern, self.slots).to(device))

    def to(self, device: torch.device, dtype: torch.dtype) -> "Prepared":
        """The same entries, planned and packed for another device or dtype."""
        planned, listing = self.planned, self.listing
        with unwatched():
            if planned.options.quantize and dtype is planned.dtype:
                codes = planned.to_matrix()
                assert isinstance(codes, QuantizedMatrix)
                matrix = codes.to(device)
            else:
                matrix = as_matrix(planned.to_tensor().to(device, dtype))  # type: ignore[assignment]
            matrix.layout = planned.structure.layout
            moved = pack(matrix, planned.options)
            if (
                moved.structure.nnz != self.nonzeros and moved.is_matrix
            ):  # some were rounded to zero
                listing = dataclasses.replace(listing, pattern=listing.pattern or self.pattern)
            is_integer = listing.is_integer and dtype is planned.dtype
            return Prepared(moved, dataclasses.replace(listing.to(device), is_integer=is_integer))
