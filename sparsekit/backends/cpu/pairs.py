"""The numba kernels for 2:4 weights."""

from ...kernels.cpu.frame.blocks import GROUP, ceil_div, round_up
from ...kernels.cpu.frame.product import Tiling
from ...kernels.cpu.pairs import gemm, gemv, tiled_gemm
from ...kernels.cpu.pairs import layout as pairs
from ...kernels.cpu.simd.bfloat16_pairs import coupling_simd
from ...kernels.cpu.simd.floats import Simd
from ...weights.formats import FLOAT_FORMATS
from ..contract import NEEDS_2_4, Problem, Work, per_problem
from ..source import Source, runtime
from .arrays import Arrays, ArraysLayout, fastest_simd_for, simd_for
from .numba_base import NumbaBackend, past_whole_vectors, too_empty, too_few_registers
from .panels import PanelBackend, panel_operations


def _row_steps(problem: Problem) -> int:
    n_out, n_in = problem.structure.shape
    return round_up(n_out, GROUP) * ceil_div(n_in, pairs.DEPTH)


class PairsLayout(ArraysLayout):
    name = "pairs"
    fields_type, module = pairs.Pairs, pairs

    @per_problem
    def nbytes(self, problem: Problem) -> int:
        return problem.weights * problem.format.value_bytes // 2 + problem.weights // 8

    def pack(self, source: Source, problem: Problem, rows: tuple[int, ...]) -> Arrays:
        return self.holding(pairs.pack(source.csr, runtime()), problem).ready_for(problem)


class _OnPairs(NumbaBackend):
    layout = PairsLayout()
    formats = tuple(each for each in FLOAT_FORMATS if each.value_bytes < 8)

    def refusal(self, problem: Problem) -> str | None:
        if not problem.structure.is_2_4:
            return NEEDS_2_4
        return super().refusal(problem) or too_empty(problem)

    def for_few_rows(self) -> NumbaBackend:
        return PairsGemv()


class PairsGemv(_OnPairs):
    name = "numba_2_4_gemv"
    revision = 2

    @per_problem
    def tiling(self, problem: Problem) -> Tiling:
        return gemv.tiling(fastest_simd_for(problem))

    def operations(self, problem: Problem, rows: int, batches: int) -> Work:
        vectors = _row_steps(problem) * (pairs.DEPTH // 2) / simd_for(problem).lanes
        products = vectors * rows / fastest_simd_for(problem).per_lane
        return {"vectors": vectors * batches, "products": products}


class PairsGemm(_OnPairs, PanelBackend):
    name = "numba_2_4_gemm"
    revision = 2

    def panel_simd(self, problem: Problem) -> Simd:
        return coupling_simd(problem.cpu.target, simd_for(problem).precision)

    @per_problem
    def tiling(self, problem: Problem) -> Tiling:
        return gemm.tiling(simd_for(problem), problem.cpu.caches, problem.structure.shape[1])

    def operations(self, problem: Problem, rows: int, batches: int) -> Work:
        row_steps = _row_steps(problem)
        entries = row_steps * (pairs.DEPTH // 2)
        return self.panel_operations(problem, rows, batches, pairs.DEPTH, entries, row_steps)

    def leftover(self, problem: Problem, rows: int) -> int:
        return self.past_whole_panels(problem, rows, gemm.most_leftover(simd_for(problem)))


class PairsTiled(_OnPairs):
    name = "numba_2_4_tiled"

    def refusal(self, problem: Problem) -> str | None:
        return super().refusal(problem) or too_few_registers(problem)

    @per_problem
    def tiling(self, problem: Problem) -> Tiling:
        return tiled_gemm.tiling(simd_for(problem), problem.cpu.caches, problem.structure.shape[1])

    def operations(self, problem: Problem, rows: int, batches: int) -> Work:
        row_steps = _row_steps(problem) / tiled_gemm.COLUMN_BLOCKS
        entries = row_steps * (tiled_gemm.DEPTH // 2)
        operations = panel_operations(problem, rows, batches, tiled_gemm.DEPTH, entries, row_steps)
        if ceil_div(rows, simd_for(problem).lanes) <= tiled_gemm.NARROW * batches:
            operations["narrow_entries"] = operations.pop("entries")
        return operations

    def leftover(self, problem: Problem, rows: int) -> int:
        simd = simd_for(problem)
        return past_whole_vectors(rows, simd.lanes, gemm.most_leftover(simd))
