"""The numba kernels on the bitmask layout, the smallest for moderate sparsity."""

from ...kernels.cpu.bitmask import gemm, gemv, tiles
from ...kernels.cpu.bitmask import layout as bitmask
from ...kernels.cpu.frame.blocks import GROUP, ceil_div, round_up
from ...kernels.cpu.frame.product import Tiling
from ...kernels.cpu.simd.floats import Simd
from ...weights.matrix import DenseMatrix, MaskedMatrix, raw_bits
from ..contract import Problem, Work, per_problem
from ..source import Source, runtime
from .arrays import Arrays, ArraysLayout, fastest_simd_for
from .numba_base import NumbaBackend, past_whole_vectors, too_empty
from .panels import PanelBackend, panel_operations


def _depth(problem: Problem) -> int:
    return gemm.fitting_depth(fastest_simd_for(problem), problem.cpu.caches)


def _row_steps(problem: Problem) -> int:
    n_out, n_in = problem.structure.shape
    return round_up(n_out, GROUP) * ceil_div(n_in, _depth(problem))


class BitmaskLayout(ArraysLayout):
    name = "bitmask"
    fields_type, module = bitmask.Bitmask, bitmask

    @per_problem
    def nbytes(self, problem: Problem) -> int:
        starts = problem.weights * 8 // (GROUP * _depth(problem))
        return problem.structure.nnz * problem.format.value_bytes + problem.weights // 8 + starts

    def pack(self, source: Source, problem: Problem, rows: tuple[int, ...]) -> Arrays:
        matrix, depth = source.matrix, _depth(problem)
        if isinstance(matrix, DenseMatrix) and not isinstance(matrix, MaskedMatrix):
            packed = bitmask.pack_dense(raw_bits(matrix.tensor), matrix.mask, depth, runtime())
        else:
            packed = bitmask.pack(source.csr, depth, runtime())
        return self.holding(packed, problem).ready_for(problem)


class _OnBitmask(NumbaBackend):
    layout = BitmaskLayout()

    def refusal(self, problem: Problem) -> str | None:
        return super().refusal(problem) or too_empty(problem)


class BitmaskGemv(_OnBitmask):
    name = "numba_bitmask_gemv"
    revision = 2

    @per_problem
    def tiling(self, problem: Problem) -> Tiling:
        return gemv.tiling(fastest_simd_for(problem), problem.cpu.caches, _depth(problem))

    def operations(self, problem: Problem, rows: int, batches: int) -> Work:
        vectors = _row_steps(problem) * _depth(problem) / fastest_simd_for(problem).columns
        if rows == 1:
            return {"lone_expansions": 3 * vectors}
        return {"expansions": 3 * vectors * batches, "products": vectors * rows}


class BitmaskGemm(_OnBitmask, PanelBackend):
    name = "numba_bitmask_gemm"
    revision = 2

    def panel_simd(self, problem: Problem) -> Simd:
        return fastest_simd_for(problem)

    @per_problem
    def tiling(self, problem: Problem) -> Tiling:
        n_in, simd = problem.structure.shape[1], fastest_simd_for(problem)
        return gemm.tiling(simd, problem.cpu.caches, n_in, _depth(problem))

    def operations(self, problem: Problem, rows: int, batches: int) -> Work:
        simd, row_steps = fastest_simd_for(problem), _row_steps(problem)
        if tiles.is_tiled(simd, ceil_div(rows, simd.lanes * batches)):
            return self._tiled_operations(problem, rows, batches)
        nnz = problem.structure.nnz
        operations = panel_operations(problem, rows, batches, _depth(problem), nnz, row_steps)
        if ceil_div(rows, simd.lanes) <= gemm.NARROW * batches:
            operations["narrow_entries"] = operations.pop("entries")
            operations["narrow_row_steps"] = operations.pop("row_steps")
        else:  # with fewer sums than it takes to hide their latency, it is no quicker
            operations["products"] = max(operations["products"], nnz * gemm.VECTORS * batches)
        return operations

    def _tiled_operations(self, problem: Problem, rows: int, batches: int) -> Work:
        simd, structure = fastest_simd_for(problem), problem.structure
        empty = structure.sparsity  # the chance that a weight row skips a line of the panel
        if simd.per_lane > 1:
            empty *= (4 * empty - 1) / 3 if structure.is_2_4 else empty
        lines, vectors = problem.weights / simd.per_lane, ceil_div(rows, simd.lanes)
        height = tiles.tile_height(simd, ceil_div(vectors, batches))
        depth, entries = _depth(problem) // simd.per_lane, lines * (1 - empty)
        operations = panel_operations(problem, rows, batches, depth, entries, _row_steps(problem))
        trips = lines * (1 - empty**height) / height
        return operations | {"trips": trips * batches, "loads": trips * vectors}

    def leftover(self, problem: Problem, rows: int) -> int:
        # For each vector of weights: expanding it costs about as much as three products do, and
        # a further vector of rows costs a product for each of its non-zeros.
        lanes = fastest_simd_for(problem).lanes
        return past_whole_vectors(rows, lanes, int(problem.structure.density * lanes) - 3)

    def for_few_rows(self) -> NumbaBackend:
        return BitmaskGemv()
