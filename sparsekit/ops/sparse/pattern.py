"""Where a sparse matrix's entries are, apart from their values."""

from dataclasses import dataclass, field, replace

import numpy as np
import scipy.sparse
import torch
from torch import Tensor

from ...host.modes import unwatched
from ...weights.sparse_input import check_compressed, for_checking


@dataclass(frozen=True, eq=False)
class Pattern:
    """The offsets and indices of CSR, or those of CSC. Both are contiguous, int32 or int64.

    A pattern that `is_private` was made by sparsekit: its indices are sound, and never change.
    """

    offsets: Tensor
    indices: Tensor
    shape: tuple[int, int]
    by_column: bool = False
    is_private: bool = False
    is_checked: bool = False  # its indices were found sound, and its offsets end with them
    # What `reordered` made. The transpose has the same arrays, and so shares it.
    _reordering: list[Tensor] = field(default_factory=list)

    @property
    def T(self) -> "Pattern":
        """The transpose, whose values are in the same order."""
        return replace(self, shape=(self.shape[1], self.shape[0]), by_column=not self.by_column)

    @property
    def is_sound(self) -> bool:
        return self.is_private or self.is_checked

    @property
    def nbytes(self) -> int:
        return sum(each.nbytes for each in (self.offsets, self.indices, *self._reordering))

    def reordered(self) -> tuple["Pattern", Tensor]:
        """A sound CSC pattern as CSR, and where each of that one's entries was."""
        assert self.by_column and self.is_sound
        if not self._reordering and self.indices.is_cuda:
            with unwatched():
                rows, order = self.indices.sort(stable=True)
                columns = torch.repeat_interleave(self.offsets.diff(), output_size=len(order))
                starts = torch.searchsorted(
                    rows, torch.arange(self.shape[0] + 1, device=rows.device, dtype=rows.dtype)
                )
                self._reordering[:] = [each.to(rows) for each in (starts, columns[order], order)]
        if not self._reordering:
            with unwatched():
                offsets, indices = self.offsets.numpy(force=True), self.indices.numpy(force=True)
                places = np.arange(len(indices), dtype=indices.dtype)
                csr = scipy.sparse.csc_array((places, indices, offsets), self.shape).tocsr()
                arrays = (torch.from_numpy(each) for each in (csr.indptr, csr.indices, csr.data))
                self._reordering[:] = [each.to(self.indices) for each in arrays]
        starts, columns, order = self._reordering
        return Pattern(starts, columns, self.shape, is_private=True), order

    def coordinates(self) -> tuple[Tensor, Tensor]:
        """The row and the column of each entry, as int64."""
        self.check()
        with unwatched():
            major = torch.repeat_interleave(self.offsets.diff().long())
            minor = self.indices[: len(major)].long()
        return (minor, major) if self.by_column else (major, minor)

    def check(self) -> None:
        """Raise an error that says what is wrong with the indices, if anything is."""
        if not self.is_sound:
            with unwatched():
                offsets, indices = map(for_checking, (self.offsets, self.indices))
                check_compressed(self.shape, offsets, indices, len(indices), self.by_column)
