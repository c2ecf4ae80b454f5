"""The numba kernels that run straight on CSR, with no transposes for a row-major b."""

import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from ...kernels.cpu.csr import launch
from ...kernels.cpu.csr.frame import Lines
from ...kernels.cpu.csr.spmm import by_columns, many_columns
from ...kernels.cpu.csr.spmv import one_column
from ...kernels.cpu.jit import compiler
from ...weights.matrix import dtype_name
from ...weights.memory import maker
from ...weights.numerics import summed
from ..contract import (
    OWN_MATMUL,
    Backend,
    Layout,
    Problem,
    Run,
    Work,
    cpu_only,
    host_cpu,
    is_beyond_layers,
)
from ..csr_counting import csr_work
from ..matmul import MATMUL, transposing_work
from ..source import runtime
from ..torch_csr import TorchCsr, too_large
from ..transposing import row_major


def product_recipe(columns: int) -> compiler.Recipe:
    return one_column if columns == 1 else many_columns


def bound(
    recipe: compiler.Recipe, a: Lines, dtype: str, index_bytes: int, columns: int
) -> launch.Launch:
    """A kernel for matrices of a's sizes, on torch's present number of threads."""
    units = launch.count_units(a.rows, a.stored, columns)
    row_bytes = columns * (8 if dtype == "float64" else 4)
    ahead = launch.entries_ahead(row_bytes) if a.width * row_bytes > host_cpu().caches.l2 else 0
    threads = torch.get_num_threads()
    if recipe is by_columns:
        planes = launch.count_planes(a, row_bytes, units, threads)
        return launch.bind_by_columns(
            runtime(), dtype, index_bytes, columns, planes, ahead, threads
        )
    return launch.bind(runtime(), recipe, dtype, index_bytes, columns, units, ahead, threads)


class NumbaCsr(Backend):
    name = "numba_csr"
    layout: Layout = TorchCsr.layout

    def refusal(self, problem: Problem) -> str | None:
        return super().refusal(problem) or too_large(problem) or cpu_only(problem)

    def work(self, problem: Problem, rows: int) -> Work:
        (n_out, n_in), parts = problem.structure.shape, _parts(problem, rows)
        work = csr_work(problem, rows, parts)
        if problem.operation is not MATMUL:
            work["biases"] = 1.0
            if rows > 1:
                work |= {"transposing_calls": 1.0, "transposes": (n_in + n_out) * rows / parts}
        return work

    def priced_work(self, problem: Problem, rows: int) -> list[tuple[str, Work]]:
        """Its own prices are from layers' weights, and say nothing of a large matrix's misses."""
        if problem.operation is not MATMUL and not is_beyond_layers(problem):
            return [(self.name, self.work(problem, rows))]
        own = [(OWN_MATMUL, csr_work(problem, rows, _parts(problem, rows)))]
        return own if problem.operation is MATMUL else own + transposing_work(problem, rows)

    def bind(self, stored: Any, problem: Problem, leading: tuple[int, ...]) -> Run:
        rows, (n_out, n_in) = math.prod(leading), problem.structure.shape
        multiply, dtype = self.summing(stored, problem, rows, (n_out, rows)), problem.dtype
        wide = summed(dtype)

        def run(x: Tensor, bias: Tensor | None) -> Tensor:
            y = multiply(row_major(x.view(rows, n_in).to(wide).T))
            y = row_major(y.T).view(*leading, n_out)
            return (y if bias is None else y.add_(bias)).to(dtype)

        return run

    def bind_matmul(self, stored: Any, problem: Problem, trailing: tuple[int, ...]) -> Run:
        shape, dtype = (problem.structure.shape[0], *trailing), problem.dtype
        multiply = self.summing(stored, problem, math.prod(trailing), shape)
        if dtype is summed(dtype):
            return multiply
        return lambda b, _: multiply(b.float()).to(dtype)

    def summing(
        self, stored: Any, problem: Problem, columns: int, shape: tuple[int, ...]
    ) -> Callable[..., Tensor]:
        """The product with a contiguous b. Both it and the result have the dtype of the sums."""
        arrays = stored.arrays
        addresses = (array.data_ptr() for array in arrays)
        a = Lines(*problem.structure.shape, len(arrays[1]), *addresses, is_trusted=True)  # type: ignore[misc]
        multiply = bound(product_recipe(columns), a, dtype_name(problem.dtype), 4, columns)
        empty = maker(shape, summed(problem.dtype))

        def run(b: Tensor, _bias: None = None, _keeps_alive: object = arrays) -> Tensor:
            y = empty()
            multiply(a, b.data_ptr(), 0, y.data_ptr())
            return y

        return run

    def load(self, problem: Problem) -> None:
        for columns in (1, 2):
            a = Lines(1, 1, 0, 0, 0, 0, is_trusted=True)
            bound(product_recipe(columns), a, dtype_name(problem.dtype), 4, columns)


def _parts(problem: Problem, columns: int) -> int:
    units = launch.count_units(problem.structure.shape[0], problem.structure.nnz, columns)
    return launch.count_parts(units, problem.threads)
