"""The numba kernels on the lists layout, at three depths.

Shallow column blocks keep x in L1 or in registers, and deep ones spend less on each column block's
bookkeeping. Each depth is a backend of its own, so the calibrated prices choose between them.
"""

import math
from typing import ClassVar, NamedTuple

import torch

from ...kernels.cpu.frame.blocks import GROUP, ceil_div
from ...kernels.cpu.frame.product import Tiling
from ...kernels.cpu.frame.tiles import fitting_height
from ...kernels.cpu.lists import gemm, gemv, word_lookup
from ...kernels.cpu.lists import layout as lists
from ...kernels.cpu.lists import tiled_gemm as tiles
from ...kernels.cpu.simd.floats import Simd
from ...weights.structure import Structure
from ..contract import Problem, Work, per_problem
from ..counting import beyond
from ..source import Source, runtime
from .arrays import Arrays, ArraysLayout, simd_for
from .numba_base import NumbaBackend, too_empty, too_few_registers
from .panels import PanelBackend

ENTRIES_PER_DEEP_COLUMN_BLOCK = 12  # in a row, on average: enough to pay for entering its loop


class _Lists(Arrays):
    def to_tensor(self) -> torch.Tensor:
        return self.to_sparse()


class Extent(NamedTuple):
    """What packing would give, estimated from the structure alone."""

    depth: int
    slots: float  # entries and padding
    row_steps: float  # pairs of a row and a column block that have entries
    tiles: int


class ListsLayout(ArraysLayout):
    stored_type, fields_type, module = _Lists, lists.Lists, lists

    def __init__(self, depth: int | None) -> None:
        """Make the layout whose column blocks have `depth` columns.

        With no `depth`, they grow with the sparsity, so that the size follows the entries alone.
        """
        self._depth, self.in_registers = depth, depth is not None
        self.label = str(depth or "deep")
        self.name = f"lists_{self.label}"

    def depth(self, structure: Structure) -> int:
        if self._depth is not None:
            return self._depth
        n_out, n_in = structure.shape
        wanted = ENTRIES_PER_DEEP_COLUMN_BLOCK * n_out * n_in // max(structure.nnz, 1)
        column_blocks = max(1, round(n_in / max(wanted, 240)))
        return max(ceil_div(n_in, column_blocks), 1)

    @per_problem
    def extent(self, problem: Problem) -> Extent:
        structure = problem.structure
        (n_out, n_in), nnz, depth = structure.shape, structure.nnz, self.depth(structure)
        column_blocks = ceil_div(n_in, depth)
        tiles = ceil_div(n_out, lists.TALLEST) * column_blocks
        cells = (n_out - structure.empty_rows) * column_blocks
        if nnz == 0:
            return Extent(depth, 0.0, 0.0, tiles)
        row_steps = cells * -math.expm1(-nnz / cells)
        # A tile's padding is half of GROUP times the gap between its longest and shortest row.
        gap = min(5 * math.sqrt(nnz / row_steps * structure.sparsity), depth)
        padding = max(tiles * gap * GROUP / 2, problem.spread.padding)  # or rows differ by more
        return Extent(depth, nnz + padding, row_steps, tiles)

    @per_problem
    def nbytes(self, problem: Problem) -> int:
        depth, slots, row_steps, tiles = self.extent(problem)
        index = lists.index_size(depth)
        return int(
            slots * (problem.format.value_bytes + index) + row_steps * (1 + index) + tiles * 16
        )

    def simd(self, problem: Problem) -> Simd:
        return gemv.lists_simd(simd_for(problem), self.in_registers)

    def most_leftover(self, problem: Problem, bundle: int = 1) -> int:
        return gemm.most_leftover(simd_for(problem), self._depth, bundle)

    def as_vectors(self, problem: Problem, leftover: int) -> float:
        """With AVX-512, what leftover rows cost as a share of one more vector of rows."""
        return MOST_LEFTOVER * leftover / max(self.most_leftover(problem), 1)

    def pack(self, source: Source, problem: Problem, rows: tuple[int, ...]) -> Arrays:
        packed = lists.pack(source.csr, self.depth(problem.structure), runtime())
        stored = self.holding(packed, problem)
        return stored if self._depth is None else stored.ready_for(problem)  # deep takes no couples


MOST_LEFTOVER = 0.8  # of a vector's products: what the most leftover rows cost. Measured on Zen 5.
BY_WORDS, BY_COUPLES = 0.8, 0.55  # of the time that whole numbers take to look up. Likewise.
SHALLOW, MIDDLE, DEEP = ListsLayout(64), ListsLayout(128), ListsLayout(None)


class _OnLists(NumbaBackend):
    layout: ListsLayout
    family: str

    def __init__(self, layout: ListsLayout) -> None:
        self.layout, self.name = layout, f"numba_lists_{self.family}_{layout.label}"

    def refusal(self, problem: Problem) -> str | None:
        return super().refusal(problem) or (None if self.layout is DEEP else too_empty(problem))


class ListsGemv(_OnLists):
    family = "gemv"
    revision = 3
    added_work: ClassVar = {3: ()}  # words are counted as fewer whole numbers

    @per_problem
    def tiling(self, problem: Problem) -> Tiling:
        depth, in_registers = self.layout.depth(problem.structure), self.layout.in_registers
        return gemv.tiling(self.layout.simd(problem), depth, in_registers)

    def operations(self, problem: Problem, rows: int, batches: int) -> Work:
        depth, slots, row_steps, _ = self.layout.extent(problem)
        slots /= 2  # a lookup is about half the work of a panel's product
        simd = self.layout.simd(problem)
        if self.layout.in_registers and word_lookup.words_pay(simd):
            slots *= BY_COUPLES if simd.couples_any_columns else BY_WORDS
        if rows > 1 and gemv.shares_decoding(simd, self.layout.in_registers):
            rows = _padded(simd, rows, batches)
            return {
                "shared_entries": slots * batches,
                "shared_products": slots * rows,
                "shared_row_steps": row_steps * batches,
            }
        misses = beyond(depth * 4, problem.cpu.caches.l1)
        return {
            "entries": slots * rows,
            "entries_from_l2": slots * rows * misses,
            "row_steps": row_steps * rows,
        }


def _padded(simd: Simd, rows: int, batches: int) -> int:
    """How many rows the lookup kernel multiplies, with those that only fill a batch up."""
    fewer, longer = divmod(rows, batches)
    counts = gemv.row_counts(simd)
    return sum(
        next(count for count in counts if count >= size) * number
        for size, number in ((fewer, batches - longer), (fewer + 1, longer))
        if number
    )


class ListsGemm(_OnLists, PanelBackend):
    family = "gemm"
    bundle = 1
    revision = 4
    added_work: ClassVar = {3: (), 4: ()}  # only the panels and the leftover rows differ

    def panel_simd(self, problem: Problem) -> Simd:
        return self.layout.simd(problem)

    @per_problem
    def tiling(self, problem: Problem) -> Tiling:
        n_in, depth = problem.structure.shape[1], self.layout.depth(problem.structure)
        return gemm.tiling(simd_for(problem), n_in, depth, self.bundle, self.layout.in_registers)

    def operations(self, problem: Problem, rows: int, batches: int) -> Work:
        extent = self.layout.extent(problem)
        operations = self.panel_operations(problem, rows, batches, *extent[:3])
        simd = simd_for(problem)
        if gemm.is_thin(simd.target) and rows <= simd.lanes // 2:
            operations["thin_products"] = operations.pop("products")
        return operations

    def leftover(self, problem: Problem, rows: int) -> int:
        simd, most = simd_for(problem), self.layout.most_leftover(problem, self.bundle)
        if self.panel_simd(problem).couples_any_columns and rows < 2 * simd.lanes:
            most = min(most, 2)  # a second vector brings couples, and so costs little
        is_past_thin = gemm.is_thin(simd.target) and rows == simd.lanes // 2 + 1
        if most and is_past_thin and self.layout is SHALLOW:  # the others fit a thin panel
            return 1
        return self.past_whole_panels(problem, rows, most)

    def for_few_rows(self) -> NumbaBackend:
        return ListsGemv(self.layout)

    def leftover_products(self, problem: Problem, leftover: int) -> float:
        if gemv.shares_decoding(simd_for(problem), self.layout.in_registers):
            return self.layout.as_vectors(problem, leftover) * self.layout.extent(problem).slots
        return super().leftover_products(problem, leftover)


class ListsTiled(_OnLists, PanelBackend):
    family = "tiled"
    revision = 3
    added_work: ClassVar = {2: (), 3: ()}  # only the panels and the leftover rows differ

    def __init__(self) -> None:
        super().__init__(SHALLOW)

    def refusal(self, problem: Problem) -> str | None:
        return super().refusal(problem) or too_few_registers(problem)

    @per_problem
    def tiling(self, problem: Problem) -> Tiling:
        return tiles.tiling(simd_for(problem), problem.cpu.caches, problem.structure.shape[1])

    def operations(self, problem: Problem, rows: int, batches: int) -> Work:
        simd, structure = simd_for(problem), problem.structure
        vectors, row_steps = ceil_div(rows, simd.lanes), self.layout.extent(problem).row_steps
        height = fitting_height(simd, ceil_div(vectors, batches))
        trips = problem.weights * (1 - structure.sparsity**height) / height
        counts = tiles.DEPTH, structure.nnz, row_steps
        operations = self.panel_operations(problem, rows, batches, *counts)
        if vectors <= tiles.NARROW * batches:  # each trip waits for the one before
            del operations["entries"]
            operations["narrow_row_steps"] = operations.pop("row_steps")
            return operations | {"narrow_trips": trips * batches}
        return operations | {"trips": trips * batches, "loads": trips * vectors}

    def leftover(self, problem: Problem, rows: int) -> int:
        return self.past_whole_panels(problem, rows, self.layout.most_leftover(problem))

    def leftover_products(self, problem: Problem, leftover: int) -> float:
        return self.layout.as_vectors(problem, leftover) * self.layout.extent(problem).slots

    def work(self, problem: Problem, rows: int) -> Work:
        """A leftover row counts as part of a vector in trips too, since they bear most of the cost.

        Otherwise it would seem cheaper here than after an interleaved panel, which it is not.
        """
        work, vectors = super().work(problem, rows), max(rows // simd_for(problem).lanes, 1)
        share = self.layout.as_vectors(problem, self.leftover(problem, rows)) / vectors
        for kind in work.keys() & {"trips", "narrow_trips", "loads"}:
            work[kind] *= 1 + share
        return work


class ListsBlocked(ListsGemm):
    """The many-row kernel in which rows with the same columns share each load of x.

    Packing sorts rows stably, which keeps such rows side by side.
    """

    family = "block"
    bundle = gemm.BUNDLE

    def refusal(self, problem: Problem) -> str | None:
        structure = problem.structure
        (n_out, n_in), block = structure.shape, structure.block_shape
        rectangle = (n_out - structure.empty_rows) * (n_in - structure.empty_columns)
        if (block is None or block[0] % self.bundle) and structure.nnz != rectangle:
            blocks = f"blocks a multiple of {self.bundle} rows high"
            return f"needs {blocks}, or only whole rows and columns pruned"
        return super().refusal(problem)
