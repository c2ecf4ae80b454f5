"""The entries that a prepared matrix arrived with, of which its layouts hold only the non-zeros.

`with_values` takes a value for each, and a mean or a maximum counts each.
"""

import dataclasses
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ...errors import InvalidValueError
from ...weights.matrix import SparseMatrix, as_tensor
from ...weights.sparse_input import checked_triples
from .pattern import Pattern

SAMPLE = 64

Sample = tuple[Tensor, Tensor]


@dataclass(frozen=True)
class Listing:
    """Each field is None unless the matrix needs it. Pickles hold its `state`."""

    pattern: Pattern | None = None  # with the stored zeros
    slots: Tensor | None = None  # for CSR with unsorted or repeated columns: each value's entry
    # For another format: some places, and its own values there, which are not those of CSR.
    sample: Sample | None = None
    is_integer: bool = False  # it arrived so, and suits any floats
    is_transposed: bool = False  # `slots` and `sample` are its transpose's

    @property
    def T(self) -> "Listing":
        pattern = self.pattern and self.pattern.T
        return dataclasses.replace(self, pattern=pattern, is_transposed=not self.is_transposed)

    @property
    def nbytes(self) -> int:
        return sum(each.nbytes for each in (self.pattern, self.slots) if each is not None)

    def to(self, device: torch.device) -> "Listing":
        return Listing.from_state(self.state(), device)

    def state(self) -> dict[str, Any]:
        pattern = self.pattern
        arrays = pattern and (pattern.offsets, pattern.indices, pattern.shape, pattern.by_column)
        return vars(self) | {"pattern": arrays}

    @classmethod
    def from_state(cls, state: dict[str, Any], device: torch.device) -> "Listing":
        fields = dict(state)
        if arrays := state["pattern"]:
            offsets, indices, *others = arrays
            fields["pattern"] = private_pattern(offsets.to(device), indices.to(device), *others)
        if state["slots"] is not None:
            fields["slots"] = state["slots"].to(device)
        return cls(**fields)


def check_order(values: Tensor, sample: Sample | None) -> None:
    """Refuse a matrix's own values in another order than by rows, which is a likely mistake."""
    if sample is None or not values.is_cpu:
        return
    places, own = (each.cpu() for each in sample)
    if torch.equal(values.detach()[places].to(own.dtype), own):
        raise InvalidValueError(
            "these values are in the order in which the matrix stored them. Give them by row and "
            "then by column; or prepare the matrix in CSR, whose own order fits, and take any "
            "transpose after `with_values`."
        )


def sample_of(own: Tensor, by_rows: Tensor) -> Sample | None:
    """Some places where two orders of a matrix's values differ, and the first's values there."""
    places = (own != by_rows).nonzero().view(-1)
    if not len(places):
        return None
    unlike = (own[places] != own[places[0]]).byte().argmax()  # so that no constant matches
    places = torch.cat([places[:: len(places) // SAMPLE + 1], places[unlike, None]])
    return places, own[places]


def private_pattern(offsets: Tensor, indices: Tensor, *others: Any) -> Pattern:
    """A pattern on arrays that nobody else holds, once they are checked."""
    Pattern(offsets, indices, *others).check()
    pattern = Pattern(offsets.int().contiguous(), indices.int().contiguous(), *others)
    return dataclasses.replace(pattern, is_private=True)


def listing_of(weight: Any, matrix: SparseMatrix, is_integer: bool) -> Listing:
    """`matrix` was made from `weight`, which is scipy's or torch's."""
    offsets, indices = matrix.with_zeros or (matrix.offsets, matrix.columns)
    found: dict[str, Any] = {}
    if matrix.with_zeros:
        arrays = (torch.from_numpy(each).to(matrix.device) for each in matrix.with_zeros)
        found["pattern"] = private_pattern(*arrays, matrix.shape)
    if matrix.layout in ("csr", "csc", "coo", "bsr", "bsc"):
        rows, columns, values = checked_triples(weight)
        places = rows.astype(np.int64) * matrix.shape[1] + columns
        is_csr = matrix.layout == "csr"
        if (places[1:] <= places[:-1]).any() and (is_csr or len(places) == len(indices)):
            starts = np.arange(matrix.shape[0]) * matrix.shape[1]
            slots = np.searchsorted(np.repeat(starts, np.diff(offsets)) + indices, places)
            if is_csr:
                found["slots"] = torch.from_numpy(slots).to(matrix.device, torch.int32)
            else:
                own = as_tensor(values).to(matrix.dtype)
                by_rows = torch.empty_like(own).index_put_((torch.from_numpy(slots),), own)
                found["sample"] = sample_of(own, by_rows)
    return Listing(**found, is_integer=is_integer)
