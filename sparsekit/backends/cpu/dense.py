"""Our own dense kernel, which reads the same row-major tensor that `F.linear` does."""

import math
from collections.abc import Callable
from typing import Any, ClassVar

from torch import Tensor

from ...kernels.cpu.dense import gemm, gemv, layout
from ...kernels.cpu.frame import bands
from ...kernels.cpu.frame.blocks import GROUP, ceil_div, round_up
from ...kernels.cpu.frame.product import Tiling
from ...kernels.cpu.jit import compiler
from ...weights.memory import is_row_major
from ..contract import Problem, Run, Work, matrices_only, per_problem
from ..counting import beyond
from ..dense import Dense
from ..source import runtime
from .arrays import fastest_simd_for
from .numba_base import NumbaBackend, past_whole_vectors

BY_PANELS = 0.82  # what a row costs by panels, over its cost by bands. Measured on Zen 5.
MOST_LEFTOVER = 0.6  # of a vector: the rows after the panels that go by bands, and are not padded


class DenseSimd(NumbaBackend):
    """By bands; or by panels where that is quicker, even with the rows padded to whole vectors."""

    name = "dense_simd"
    layout = Dense.layout
    revision = 4
    added_work: ClassVar = {2: (), 3: (), 4: ()}  # panels are counted as fewer rows by bands

    def refusal(self, problem: Problem) -> str | None:
        return super().refusal(problem) or matrices_only(problem)

    @per_problem
    def tiling(self, problem: Problem) -> Tiling:
        n_in = problem.structure.shape[1]
        return gemv.tiling(fastest_simd_for(problem), problem.cpu.caches, n_in)

    def tiling_for(self, problem: Problem, rows: int) -> Tiling:
        if not _as_panels(problem, rows):
            return self.tiling(problem)
        n_in = problem.structure.shape[1]
        return gemm.tiling(fastest_simd_for(problem), problem.cpu.caches, n_in)

    def leftover(self, problem: Problem, rows: int) -> int:
        return _leftover(problem, rows)

    def leftover_products(self, problem: Problem, leftover: int) -> float:
        return self.operations(problem, leftover, 1)["products"]

    def operations(self, problem: Problem, rows: int, batches: int) -> Work:
        if fewer := _as_panels(problem, rows):
            rows, batches = fewer, self.tiling(problem).batches(fewer)
        simd, (n_out, n_in) = fastest_simd_for(problem), problem.structure.shape
        height, (whole, edge) = round_up(n_out, GROUP), divmod(n_in, simd.columns)
        vectors = height * (whole + bool(edge))
        row_steps = height * (ceil_div(whole, gemv.STRETCH) + bool(edge))
        tiles = batches * ceil_div(ceil_div(rows, batches), bands.rows_at_once(simd))
        batch_bytes = rows / batches * whole * simd.target.vector_bytes
        return {
            "vectors": vectors * tiles,
            "products": vectors * rows,
            "row_steps": row_steps * tiles,
            "sums": row_steps * rows,
            "edges": height * edge * batches,
            "products_from_l3": vectors * rows * beyond(batch_bytes, problem.cpu.caches.l2 * 2 / 3),
        }

    def bind(self, stored: Any, problem: Problem, leading: tuple[int, ...]) -> Run:
        multiply, weight = self.for_any_weight(problem, leading), stored.tensor
        assert is_row_major(weight)  # any other is copied, or planned for `F.linear` alone
        return lambda x, bias: multiply(x, bias, weight.data_ptr())

    def for_any_weight(
        self, problem: Problem, leading: tuple[int, ...]
    ) -> Callable[[Tensor, Tensor | None, int], Tensor]:
        """The product with x, a bias, and the address of any contiguous weight of this shape."""
        return self._bound(_fields(problem, math.prod(leading)), problem, leading)

    def operands(self, stored: Any, problem: Problem, rows: int) -> tuple[Any, int]:
        return _fields(problem, rows), stored.tensor.data_ptr()

    def load(self, problem: Problem) -> None:
        super().load(problem)
        if gemm.can_take(simd := fastest_simd_for(problem), *problem.structure.shape):
            compiler.load(gemm.dense_gemm, runtime().target, simd.precision)


def _leftover(problem: Problem, rows: int) -> int:
    lanes = fastest_simd_for(problem).lanes
    odd = past_whole_vectors(rows, lanes, int(lanes * MOST_LEFTOVER))
    return odd if _as_panels(problem, rows - odd) else 0


def _fields(problem: Problem, rows: int) -> layout.RowMajor:
    simd = fastest_simd_for(problem)
    is_deep = _as_panels(problem, rows - _leftover(problem, rows))
    depth = gemm.fitting_depth(simd, problem.cpu.caches) if is_deep else simd.columns
    return layout.describe(*problem.structure.shape, depth)


def _as_panels(problem: Problem, rows: int) -> int | None:
    """How many rows by bands cost as much as these do by panels; None unless that is fewer."""
    simd = fastest_simd_for(problem)
    if rows <= simd.lanes or not gemm.can_take(simd, *problem.structure.shape):
        return None
    fewer = math.ceil(round_up(rows, simd.lanes) * BY_PANELS)
    return fewer if fewer < rows else None
