"""The numba kernels on the bitmask layout, the smallest for moderate sparsity."""

import functools

from ...kernels.bitmask import few_rows, many_rows
from ...kernels.bitmask import layout as bitmask
from ...kernels.frame.product import Tiling
from ...kernels.frame.slabs import GROUP, ceil_div, round_up
from ..contract import Cpu, Layout, Problem, Work, per_problem
from ..source import Source, runtime
from .numba_base import Arrays, NumbaBackend, panel_operations, simd_for, too_empty


@functools.cache
def _depth(cpu: Cpu) -> int:
    return many_rows.fitting_depth(cpu.target, cpu.caches)


def _row_steps(problem: Problem) -> int:
    n_out, n_in = problem.structure.shape
    return round_up(n_out, GROUP) * ceil_div(n_in, _depth(problem.cpu))


class BitmaskLayout(Layout):
    name = "bitmask"

    @per_problem
    def nbytes(self, problem: Problem) -> int:
        starts = problem.weights * 8 // (GROUP * _depth(problem.cpu))
        return problem.structure.nnz * problem.format.value_bytes + problem.weights // 8 + starts

    def pack(self, source: Source, problem: Problem, rows: tuple[int, ...]) -> Arrays:
        return Arrays(
            bitmask.pack(source.csr, _depth(problem.cpu), runtime()), problem.dtype, bitmask
        )


class _OnBitmask(NumbaBackend):
    layout = BitmaskLayout()

    def refusal(self, problem: Problem) -> str | None:
        return super().refusal(problem) or too_empty(problem)


class Expand(_OnBitmask):
    name = "numba_expand"

    @per_problem
    def tiling(self, problem: Problem) -> Tiling:
        return few_rows.tiling(simd_for(problem), problem.cpu.caches, _depth(problem.cpu))

    def operations(self, problem: Problem, rows: int, batches: int) -> Work:
        vectors = _row_steps(problem) * _depth(problem.cpu) / simd_for(problem).lanes
        if rows == 1:
            return {"lone_expansions": 3 * vectors}
        return {"expansions": 3 * vectors * batches, "products": vectors * rows}


class Walk(_OnBitmask):
    name = "numba_walk"

    @per_problem
    def tiling(self, problem: Problem) -> Tiling:
        return many_rows.tiling(
            simd_for(problem), problem.cpu.caches, problem.structure.shape[1], _depth(problem.cpu)
        )

    def operations(self, problem: Problem, rows: int, batches: int) -> Work:
        nnz = problem.structure.nnz
        operations = panel_operations(
            problem, rows, batches, _depth(problem.cpu), nnz, _row_steps(problem)
        )
        if ceil_div(rows, simd_for(problem).lanes) <= many_rows.NARROW * batches:
            operations["narrow_entries"] = operations.pop("entries")
            operations["narrow_row_steps"] = operations.pop("row_steps")
        else:  # with fewer sums than it takes to hide their latency, it is no quicker
            operations["products"] = max(operations["products"], nnz * many_rows.VECTORS * batches)
        return operations

    @per_problem
    def tail(self, problem: Problem) -> tuple[NumbaBackend, int]:
        # For each vector of weights: expanding it costs about as much as three products do, and
        # a further vector of rows costs a product for each of its non-zeros.
        return Expand(), int(problem.structure.density * simd_for(problem).lanes) - 3
