"""The numba kernels on the lists layout, at three depths.

Shallow steps keep x in L1 or in registers, and deep ones spend less on each step's bookkeeping.
Each depth is a backend of its own, so the calibrated prices choose between them.
"""

import math

import numpy as np
import torch

from .. import machine
from ..kernels import interleave, lists, lookup
from ..kernels.product import Tiling
from ..kernels.slabs import GROUP, ceil_div, round_up
from ..matrix import from_raw_bits
from ..structure import Structure
from .contract import Layout, Problem, Work
from .counting import beyond
from .numba_base import Arrays, NumbaBackend, panel_operations, simd_for, too_empty
from .source import Source, runtime

ENTRIES_PER_DEEP_STEP = 12  # in a row, on average: enough to pay for entering its loop


class _Lists(Arrays):
    def to_tensor(self) -> torch.Tensor:
        rows, columns, values = lists.entries(self.fields)
        indices, shape = torch.from_numpy(np.stack([rows, columns])), self.fields[:2]
        values_ = from_raw_bits(values, self.dtype)
        return torch.sparse_coo_tensor(
            indices, values_, shape, device="cpu", check_invariants=False
        )


class ListsLayout(Layout):
    def __init__(self, depth: int | None) -> None:
        """With no `depth`, steps grow with the sparsity, and the size follows the entries alone."""
        self._depth = depth
        self.label = str(depth or "deep")
        self.name = f"lists_{self.label}"

    def depth(self, structure: Structure) -> int:
        if self._depth is not None:
            return self._depth
        n_out, n_in = structure.shape
        wanted = ENTRIES_PER_DEEP_STEP * n_out * n_in // max(structure.nnz, 1)
        steps = max(1, round(n_in / max(wanted, 240)))
        return max(ceil_div(n_in, steps), 1)

    def row_steps(self, structure: Structure) -> float:
        """About how many pairs of a row and a step have entries."""
        cells = (structure.shape[0] - structure.empty_rows) * self._steps(structure)
        return cells * -math.expm1(-structure.nnz / cells) if cells else 0.0

    def slots(self, structure: Structure) -> float:
        """About how many entries there are with padding: in each tile, half of GROUP times the
        gap between its longest and shortest row."""
        if structure.nnz == 0:
            return 0.0
        tiles = ceil_div(structure.shape[0], lists.TALLEST) * self._steps(structure)
        mean = structure.nnz / self.row_steps(structure)
        gap = min(5 * math.sqrt(mean * structure.sparsity), self.depth(structure))
        return structure.nnz + tiles * gap * GROUP / 2

    def nbytes(self, problem: Problem) -> int:
        structure = problem.structure
        index = lists.index_size(self.depth(structure))
        tiles = ceil_div(structure.shape[0], lists.TALLEST) * self._steps(structure)
        entries = self.slots(structure) * (problem.dtype.itemsize + index)
        return int(entries + self.row_steps(structure) * (1 + index) + tiles * 16)

    def pack(self, source: Source, problem: Problem, rows: tuple[int, ...]) -> Arrays:
        packed = lists.pack(source.csr, self.depth(problem.structure), runtime())
        return _Lists(packed, problem.dtype, lists.unpack)

    def _steps(self, structure: Structure) -> int:
        return ceil_div(structure.shape[1], self.depth(structure))


SHALLOW, MIDDLE, DEEP = ListsLayout(64), ListsLayout(128), ListsLayout(None)


class _OnLists(NumbaBackend):
    layout: ListsLayout
    family: str

    def __init__(self, layout: ListsLayout) -> None:
        self.layout, self.name = layout, f"numba_{self.family}_{layout.label}"

    def refusal(self, problem: Problem) -> str | None:
        return super().refusal(problem) or (None if self.layout is DEEP else too_empty(problem))


class Lookup(_OnLists):
    family = "lookup"

    def tiling(self, problem: Problem) -> Tiling:
        return lookup.tiling(self.layout.depth(problem.structure), self.layout is not DEEP)

    def operations(self, problem: Problem, rows: int, batches: int) -> Work:
        structure, layout = problem.structure, self.layout
        window = layout.depth(structure) * 4
        entries = layout.slots(structure) * rows / 2
        return {
            "entries": entries,
            "entries_from_l2": entries * beyond(window, machine.caches().l1),
            "row_steps": layout.row_steps(structure) * rows,
        }


class Interleave(_OnLists):
    family = "interleave"
    bundle = 1

    def tiling(self, problem: Problem) -> Tiling:
        structure = problem.structure
        depth = self.layout.depth(structure)
        return interleave.tiling(simd_for(problem.dtype), structure.shape[1], depth, self.bundle)

    def operations(self, problem: Problem, rows: int, batches: int) -> Work:
        structure, layout = problem.structure, self.layout
        counts = layout.depth(structure), layout.slots(structure), layout.row_steps(structure)
        return panel_operations(problem, rows, batches, *counts)

    def tail(self, problem: Problem) -> tuple[NumbaBackend, int] | None:
        in_registers = self.layout is not DEEP and simd_for(problem.dtype).lanes == 16
        return (Lookup(self.layout), 1) if in_registers else None


class Block(Interleave):
    """Rows with the same columns share each load of x. The stable sort keeps them side by side."""

    family = "block"
    bundle = interleave.BUNDLE

    def refusal(self, problem: Problem) -> str | None:
        structure = problem.structure
        (n_out, n_in), block = structure.shape, structure.block_shape
        rectangle = (n_out - structure.empty_rows) * (n_in - structure.empty_columns)
        if (block is None or block[0] % self.bundle) and structure.nnz != rectangle:
            return f"needs blocks a multiple of {self.bundle} rows high, or only whole rows and columns pruned"
        return super().refusal(problem)
