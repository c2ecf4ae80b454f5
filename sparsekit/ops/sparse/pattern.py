"""Where a sparse matrix's entries are, apart from their values."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ...backends.source import runtime, warn_of_failure
from ...errors import KernelError
from ...host import devices
from ...host.modes import unwatched
from ...kernels.cpu.csr.sorting import Sorting, counting_sort
from ...weights.memory import zeroed
from ...weights.sparse_input import check_compressed, for_checking
from . import constants

Arrays = tuple[Tensor, ...]


@dataclass(frozen=True, eq=False)
class Pattern:
    """The offsets and indices of CSR, or those of CSC. Both are contiguous, int32 or int64.

    A pattern that `is_private` was made by sparsekit: its indices are sound, int32 and fixed.
    """

    offsets: Tensor
    indices: Tensor
    shape: tuple[int, int]
    by_column: bool = False
    is_private: bool = False
    is_checked: bool = False  # its indices were found sound, and its offsets end with them
    # What `derived` has made. The transpose has the same arrays, and so shares it.
    _derived: dict[str, Any] = field(default_factory=dict)
    # Likewise, the GPU kernels that are bound to its arrays as CSR, by b's width.
    bound: dict[int, Any] = field(default_factory=dict)

    @property
    def T(self) -> "Pattern":
        """The transpose, whose values are in the same order."""
        arrays, flags = (self.offsets, self.indices), (self.is_private, self.is_checked)
        shared = self._derived, self.bound
        return Pattern(*arrays, self.shape[::-1], not self.by_column, *flags, *shared)

    @property
    def is_sound(self) -> bool:
        return self.is_private or self.is_checked

    @property
    def nbytes(self) -> int:
        made = (each for group in list(self._derived.values()) for each in group)
        return sum(each.nbytes for each in (self.offsets, self.indices, *made))

    def derived(self, name: str, make: Callable[[], Any]) -> Any:
        """A tuple of tensors or patterns that follow from its arrays. It is made once."""
        if name not in self._derived:
            with unwatched():
                made = make()
            if devices.is_capturing(self.indices.device):  # it is filled only by a replay
                return made
            self._derived[name] = made
        return self._derived[name]

    def reordered(self) -> tuple["Pattern", Tensor]:
        """A sound CSC pattern as CSR, and where each of that one's entries was."""
        assert self.by_column and self.is_sound
        return self.derived(
            "reordered", lambda: by_rows(self.indices, self.offsets, self.shape, is_compressed=True)
        )

    def as_csr(self) -> "Pattern":
        """A sound pattern in CSR, which it may be already."""
        return self.reordered()[0] if self.by_column else self

    def in_csr(self, values: Tensor) -> tuple["Pattern", Tensor]:
        """A sound pattern as CSR, and its values in that order."""
        if not self.by_column:
            return self, values
        pattern, order = self.reordered()
        return pattern, constants.derived(values, "in CSR", lambda: values.index_select(0, order))

    def row_counts(self) -> Tensor:
        """How many entries each row of a sound pattern has, but at least one, as a column."""
        offsets = self.as_csr().offsets
        name = "counts of indices" if self.by_column else "counts"
        return self.derived(name, lambda: (offsets.diff().clamp(min=1).float()[:, None],))[0]

    def entry_counts(self) -> Tensor:
        """For each entry of a private pattern, how many its row has."""

        def make() -> Arrays:
            if self.by_column:
                return (self.row_counts().view(-1).index_select(0, self.indices),)
            counts = self.offsets.diff()
            return (counts.float().repeat_interleave(counts, output_size=len(self.indices)),)

        return self.derived(f"counts by entry, {self.by_column}", make)[0]

    def coordinates(self) -> tuple[Tensor, Tensor]:
        """The row and the column of each entry, as int64."""
        self.check()
        with unwatched():
            major = torch.repeat_interleave(self.offsets.diff().long())
            minor = self.indices[: len(major)].long()
        return (minor, major) if self.by_column else (major, minor)

    def places_of(self, some: "Pattern") -> Tensor:
        """Which of its entries each of `some` is. Both are CSR, with sorted columns."""
        width, both = self.shape[1], map(Pattern.coordinates, (self, some))
        return torch.searchsorted(*(rows * width + columns for rows, columns in both))

    def check(self) -> None:
        """Raise an error that says what is wrong with the indices, if anything is."""
        if not self.is_sound:
            with unwatched():
                offsets, indices = map(for_checking, (self.offsets, self.indices))
                check_compressed(self.shape, offsets, indices, len(indices), self.by_column)


def by_rows(
    rows: Tensor, columns: Tensor, shape: tuple[int, int], is_compressed: bool = False
) -> tuple[Pattern, Tensor] | None:
    """A private CSR pattern of these entries, repeats included, and where each of its own was.

    It returns None if one lies outside the shape. Both tensors are contiguous and of one type, and
    nothing else writes to them. With `is_compressed`, they are the sound arrays of CSC.
    """
    try:
        sort = _by_counting if rows.is_cpu and shape[1] else _by_torch
        arrays = sort(rows, columns, shape, is_compressed)
    except KernelError as error:
        warn_of_failure(error)
        arrays = _by_torch(rows, columns, shape, is_compressed)
    if arrays is None:
        return None
    return Pattern(arrays[0], arrays[1], shape, is_private=True), arrays[2]


def _by_counting(
    rows: Tensor, columns: Tensor, shape: tuple[int, int], is_compressed: bool
) -> Arrays | None:
    offsets = zeroed((shape[0] + 2,), torch.int32)
    indices, order = offsets.new_empty(len(rows)), offsets.new_empty(len(rows))
    addresses = (each.data_ptr() for each in (rows, columns, offsets, indices, order))
    settings = np.dtype(f"i{rows.itemsize}"), is_compressed
    runtime().run(counting_sort, settings, Sorting(*shape, len(rows), *addresses))
    return None if offsets.numpy()[-1] < 0 else (offsets[:-1], indices, order)


def _by_torch(
    rows: Tensor, columns: Tensor, shape: tuple[int, int], is_compressed: bool
) -> Arrays | None:
    if is_compressed:
        columns = torch.repeat_interleave(columns.diff(), output_size=len(rows))
    elif ((rows < 0) | (rows >= shape[0]) | (columns < 0) | (columns >= shape[1])).any():
        return None
    rows, order = rows.int().sort(stable=True)
    firsts = torch.arange(shape[0] + 1, device=rows.device, dtype=rows.dtype)
    return torch.searchsorted(rows, firsts, out_int32=True), columns.int()[order], order.int()
