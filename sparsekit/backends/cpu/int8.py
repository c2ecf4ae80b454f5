"""The numba kernels for int8 weights: dense, under a bitmask, and in windows."""

import contextlib
import math
from collections.abc import Callable
from dataclasses import dataclass, replace

import numpy as np
import torch
import torch.nn.functional as F

from ...errors import KernelError
from ...kernels.cpu.frame import product
from ...kernels.cpu.frame.blocks import ceil_div
from ...kernels.cpu.frame.product import Tiling
from ...kernels.cpu.images.geometry import Geometry
from ...kernels.cpu.int8.column_blocks import depth_for, steps_for, table_bytes
from ...kernels.cpu.int8.dequantize import Dequantization, dequantize
from ...kernels.cpu.int8.quantize_inputs import SPARE
from ...kernels.cpu.jit.target import PRECISIONS
from ...kernels.cpu.quads import gemm as quad_product
from ...kernels.cpu.quads import layout as quads
from ...kernels.cpu.quads import packing as quad_packing
from ...kernels.cpu.simd.int8 import QUAD, ByteSimd, byte_simd
from ...kernels.cpu.windows import gemm as window_product
from ...kernels.cpu.windows import layout as windows
from ...weights.formats import INT8
from ...weights.formats.quantized import QuantizedMatrix
from ...weights.matrix import DenseMatrix, dtype_name, raw_bits
from ...weights.memory import fresh
from ..contract import Problem, Run, Work, per_problem
from ..convolution import bind_unfolded, image_maker
from ..fusion import Fusion
from ..source import Source, runtime, warn_of_failure
from .arrays import Arrays, ArraysLayout
from .numba_base import NumbaBackend, launch, too_empty

# What a product costs without a dot-product instruction, where one with it costs 1. Counting that
# here lets one CPU's prices serve another of the same width. Measured on Zen 5.
SPELLED_OUT_DOT, SPELLED_OUT_WINDOW = 3.0, 1.75
SECOND_PERMUTE = 1.3  # in a wide window; measured on Zen 3
TABLE_EXPANSION = 1.5  # for each 16 bytes, where a whole vector's expansion by VBMI2 costs 1
# A model's weights would evict from L3 the Python that runs between its layers, so they bypass it.
# That slows their own reading by about 5%, which outweighs the gain with more codes than this.
MOST_BYPASSING = 1 << 29


@dataclass(frozen=True)
class Codes(Arrays):
    """A weight in one of the int8 layouts. Its module has `unpack` and `unpack_in_numpy`."""

    def to_dense(self) -> torch.Tensor:
        codes, scales = self._unpacked(), self.fields.scales
        with contextlib.suppress(KernelError):
            dense, precision = fresh(codes.shape, self.dtype), PRECISIONS[dtype_name(self.dtype)]
            job = Dequantization(len(codes), codes.shape[1], codes, scales, raw_bits(dense))
            runtime().run(dequantize, [precision], job)
            return dense
        matrix = DenseMatrix(torch.from_numpy(codes), owned=True)
        return QuantizedMatrix(INT8, matrix, torch.from_numpy(scales), self.dtype).to_dense()

    def to_codes(self) -> torch.Tensor:
        return torch.from_numpy(self._unpacked())

    def _unpacked(self) -> np.ndarray:
        try:
            return self.module.unpack(self.fields, runtime())
        except KernelError as error:  # this is the only copy of the codes, so it must not fail
            warn_of_failure(error)
            return self.module.unpack_in_numpy(self.fields)

    def to_sparse(self) -> torch.Tensor:
        return self.to_dense().to_sparse()

    def refilled(self, values: torch.Tensor, nnz: int) -> None:
        return None  # new values need new scales


class QuadCodes(Codes):
    def lookup(self) -> Callable[[torch.Tensor], torch.Tensor] | None:
        weight = self.fields
        if weight.masks.size:
            return None
        by_row = torch.from_numpy(quads.by_quad(weight, weight.values).swapaxes(1, 2))
        scales = torch.from_numpy(weight.scales[: weight.n_out, None])

        def rows(indices: torch.Tensor) -> torch.Tensor:
            own = F.embedding(indices, scales)  # first, since it checks them
            flat = indices.reshape(-1)
            codes = by_row[flat // weight.height, flat % weight.height].contiguous()
            codes = codes.view(torch.int8)[:, : weight.n_in].view(*indices.shape, weight.n_in)
            return (codes * own).to(self.dtype)

        return rows


class QuadLayout(ArraysLayout):
    stored_type, fields_type, module = QuadCodes, quads.Quads, quads

    def __init__(self, name: str, keeps_zeros: bool) -> None:
        self.name, self.is_dense = name, keeps_zeros

    def nbytes(self, problem: Problem) -> int:
        codes = problem.weights if self.is_dense else problem.structure.nnz + problem.weights // 8
        return codes + table_bytes(*problem.structure.shape)

    def pack(self, source: Source, problem: Problem, rows: tuple[int, ...]) -> Arrays:
        matrix, height = source.quantized, quad_product.shape_for(problem.cpu.target).height
        codes, scales = matrix.dense_codes.numpy(), matrix.scales.numpy()
        packed = quad_packing.pack(codes, scales, height, self.is_dense, runtime())
        return self.holding(packed, problem)


class WindowLayout(ArraysLayout):
    stored_type, fields_type, module = Codes, windows.Windows, windows

    def __init__(self, is_wide: bool) -> None:
        self.name, self.is_wide = "int8_wide" if is_wide else "int8_windows", is_wide

    @per_problem
    def count(self, problem: Problem) -> float:
        """About how many windows the weight needs.

        A slab needs enough to give its fullest row four slots each, and enough to cover the columns
        that it uses. On random patterns, the root of their squares is within 15% of the truth.
        """
        structure, simd = problem.structure, _simd(problem)
        (n_out, n_in), density = structure.shape, structure.density
        if structure.nnz == 0:
            return 0.0
        by_chance = 1 + 1.7 * math.sqrt((1 - density) / (density * min(depth_for(n_in), n_in)))
        imbalance = structure.row_imbalance
        fullest = min(density * max(by_chance, min(0.9 * imbalance, 1 + math.log(imbalance))), 1)
        reach = windows.width_of(simd.target, self.is_wide) - windows.grain(simd.target) // 3
        for_a_column = math.hypot(fullest / QUAD, 1 / (reach + 1 / (simd.lanes * density)))
        for_a_column = min(for_a_column, (0.52 if structure.is_2_4 else 1.0) / QUAD)
        return min(for_a_column * n_in * ceil_div(n_out, simd.lanes), structure.nnz)

    def nbytes(self, problem: Problem) -> int:
        (n_out, n_in), simd = problem.structure.shape, _simd(problem)
        each = windows.position_bytes(simd.target, self.is_wide) + simd.size + 2
        starts = 8 * ceil_div(n_out, simd.lanes) * steps_for(n_in)
        return round(self.count(problem) * each) + starts + table_bytes(n_out, n_in)

    def pack(self, source: Source, problem: Problem, rows: tuple[int, ...]) -> Arrays:
        scales = source.quantized.scales.numpy()
        packed = windows.pack(source.csr, scales, self.is_wide, runtime())
        return self.holding(packed, problem)


class _OnCodes(NumbaBackend):
    formats = (INT8,)

    def refusal(self, problem: Problem) -> str | None:
        return super().refusal(problem) or too_empty(problem)

    def bind_convolution(self, stored: Arrays, problem: Problem, image: Geometry) -> Run:
        """The kernel unfolds a channels-last image itself, as it rounds x."""
        if image.is_pointwise or not image.is_channels_last:
            return bind_unfolded(self, stored, problem, image)
        job = self.job(stored.fields, problem, image.positions, SPARE + problem.structure.shape[1])
        multiply, empty = product.bind(runtime(), job, image), image_maker(problem, image)

        def run(
            x: torch.Tensor, bias: torch.Tensor | None, fusion: Fusion | None = None
        ) -> torch.Tensor:
            launch(multiply, x, y := empty(), bias, fusion)
            return y

        return run


class Int8Quads(_OnCodes):
    def __init__(self, keeps_zeros: bool) -> None:
        self.layout = QuadLayout("int8_dense" if keeps_zeros else "int8_bitmask", keeps_zeros)
        self.name = f"numba_{self.layout.name}"

    @per_problem
    def tiling(self, problem: Problem) -> Tiling:
        cpu, n_in = problem.cpu, problem.structure.shape[1]
        usual = quad_product.tiling(cpu.target, cpu.caches, n_in, self.layout.is_dense)
        codes = problem.working_set / problem.dtype.itemsize
        bypasses = problem.is_frozen and 2 * cpu.caches.l3 < codes < MOST_BYPASSING
        return replace(usual, bypasses=bypasses)

    def operations(self, problem: Problem, rows: int, batches: int) -> Work:
        (n_out, n_in), simd = problem.structure.shape, _simd(problem)
        shape = quad_product.shape_for(problem.cpu.target)
        across = ceil_div(n_out, shape.height) * shape.vectors
        vectors = across * ceil_div(n_in, QUAD)
        operations = {
            "products": vectors * rows * (1.0 if _has_dots(simd) else SPELLED_OUT_DOT),
            "passes": vectors * ceil_div(rows, shape.lines),
            "sums": 2 * across * steps_for(n_in) * rows,
        }
        if not self.layout.is_dense:
            each = 1.0 if simd.has_expand else TABLE_EXPANSION * simd.size / 16
            kind = "lone_expansions" if rows <= shape.lines else "expansions"
            operations[kind] = vectors * batches * each
        return operations


class Int8Windows(_OnCodes):
    def __init__(self, is_wide: bool) -> None:
        self.layout: WindowLayout = WindowLayout(is_wide)
        self.name = f"numba_{self.layout.name}"
        self.priced_like = "numba_int8_windows" if is_wide else None

    def refusal(self, problem: Problem) -> str | None:
        if self.layout.is_wide and _simd(problem).window > 16:
            return "this CPU's ordinary windows are wider still"
        return super().refusal(problem)

    @per_problem
    def tiling(self, problem: Problem) -> Tiling:
        cpu, n_in = problem.cpu, problem.structure.shape[1]
        return window_product.tiling(cpu.target, cpu.caches, n_in, self.layout.is_wide)

    def operations(self, problem: Problem, rows: int, batches: int) -> Work:
        (n_out, n_in), simd = problem.structure.shape, _simd(problem)
        count, tiles = self.layout.count(problem), ceil_div(n_out, simd.lanes) * steps_for(n_in)
        passes = ceil_div(rows, window_product.most_lines(simd.target, self.layout.is_wide))
        each = 1.0 if _has_dots(simd) else SPELLED_OUT_WINDOW
        each += SECOND_PERMUTE if self.layout.is_wide else 0.0
        return {
            "products": count * rows * each,
            "passes": 2 * count * passes,
            "tiles": 4 * tiles * passes,
            "sums": 2 * tiles * rows,
        }


def _simd(problem: Problem) -> ByteSimd:
    return byte_simd(problem.cpu.target)


def _has_dots(simd: ByteSimd) -> bool:
    return simd.has_vnni or simd.has_sdot
