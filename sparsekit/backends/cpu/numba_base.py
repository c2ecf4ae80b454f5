"""What the numba backends share: the call from torch, and the count of its work."""

import math
from abc import abstractmethod
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import torch

from ...kernels.cpu.frame import product
from ...kernels.cpu.frame.blocks import GROUP, ceil_div
from ...kernels.cpu.frame.product import Tiling
from ...kernels.cpu.jit import compiler
from ...weights.outputs import maker
from ..contract import Backend, Into, Problem, Run, Work, cpu_only
from ..counting import traffic
from ..fusion import Fusion
from ..source import WIDEST, runtime
from .arrays import Arrays, simd_for

THREAD_WORTH = 20_000  # instructions: with less to do, waking a thread costs more than it saves
CODES_FETCHED = 6  # from memory by one thread, in the time of an instruction
HUGE_WEIGHT, EMPTIEST = 1 << 28, 1000  # elements, and elements for each non-zero


class NumbaBackend(Backend):
    @abstractmethod
    def tiling(self, problem: Problem) -> Tiling: ...

    @abstractmethod
    def operations(self, problem: Problem, rows: int, batches: int) -> Work:
        """Work for all threads together, in units of a few instructions each."""

    def refusal(self, problem: Problem) -> str | None:
        if problem.structure.shape[1] > WIDEST:
            return f"its 32-bit indices stop at {WIDEST:,} columns"
        return super().refusal(problem) or cpu_only(problem)

    def tiling_for(self, problem: Problem, rows: int) -> Tiling:
        """The tiling for this many rows, in a backend that has several kernels."""
        return self.tiling(problem)

    def leftover(self, problem: Problem, rows: int) -> int:
        """How many of the last rows the kernel multiplies by its layout's method for few rows.

        Without that, a 17th row would cost as much as 16 more.
        """
        return 0

    def for_few_rows(self) -> "NumbaBackend":
        """The backend whose method that is."""
        return self

    def leftover_products(self, problem: Problem, leftover: int) -> float:
        """The cost of leftover rows in products: calibration has too few for a price of their own.

        A unit of the method for few rows takes about two.
        """
        return 2 * sum(self.for_few_rows().operations(problem, leftover, 1).values())

    def work(self, problem: Problem, rows: int) -> Work:
        leftover = self.leftover(problem, rows)
        body = rows - leftover
        batches = self.tiling_for(problem, body).batches(body)
        operations = self.operations(problem, body, batches)
        parts = threads_worth(problem, operations, batches)
        work = {kind: count / parts for kind, count in operations.items()}
        if leftover:
            kind = "thin_products" if "thin_products" in work else "products"
            work[kind] += self.leftover_products(problem, leftover) / parts
        # Each thread copies the batches that it has a share in.
        straddled = 0.5 if parts > 1 else 0.0
        loaded = body / batches * min(batches, ceil_div(batches, parts) + straddled)
        work["inputs"] = loaded * problem.structure.shape[1]
        work["outputs"] = rows * problem.structure.shape[0] / parts
        work["call"] = 1.0
        work["launch"] = 1 if parts > 1 else 0
        return work | traffic(problem, self.layout.nbytes(problem), parts, batches)

    def job(self, fields: Any, problem: Problem, rows: int, spare: int = 0) -> product.Job:
        """Each thread gets `spare` numbers of spare scratch at least."""
        leftover = self.leftover(problem, rows)
        body = rows - leftover
        tiling, precision = self.tiling_for(problem, body), simd_for(problem).precision
        tiling, batches = replace(tiling, spare=max(tiling.spare, spare)), tiling.batches(body)
        parts = threads_worth(problem, self.operations(problem, body, batches), batches)
        return product.job_for(runtime(), precision, tiling, fields, body, leftover, parts)

    def operands(self, stored: Any, problem: Problem, rows: int) -> tuple[Any, int]:
        """The weight's fields for `job`, and its address if it is read in place."""
        return stored.fields, 0

    def bind(self, stored: Arrays, problem: Problem, leading: tuple[int, ...]) -> Run:
        return self._bound(stored.fields, problem, leading)

    def bind_into(self, stored: Any, problem: Problem, rows: int) -> Into:
        fields, in_place = self.operands(stored, problem, rows)
        multiply = product.bind(runtime(), self.job(fields, problem, rows))
        return lambda x, y, bias, fusion: launch(multiply, x, y, bias, fusion, in_place)

    def _bound(self, fields: Any, problem: Problem, leading: tuple[int, ...]) -> Callable[..., Any]:
        """A `Run`, which also takes the address of a weight that is read in place."""
        n_out = problem.structure.shape[0]
        multiply = product.bind(runtime(), self.job(fields, problem, math.prod(leading)))
        empty = maker((*leading, n_out), problem.dtype)

        def run(x: torch.Tensor, bias: torch.Tensor | None, weight: int = 0) -> torch.Tensor:
            y = empty()
            multiply(x.data_ptr(), y.data_ptr(), 0 if bias is None else bias.data_ptr(), weight)
            return y

        return run

    def load(self, problem: Problem) -> None:
        tiling, precision = self.tiling(problem), simd_for(problem).precision
        compiler.load(tiling.recipe, runtime().target, precision, *tiling.settings)


def launch(
    multiply: product.Product,
    x: torch.Tensor,
    y: torch.Tensor,
    bias: torch.Tensor | None,
    fusion: Fusion | None,
    in_place: int = 0,
) -> None:
    addresses = x.data_ptr(), y.data_ptr(), 0 if bias is None else bias.data_ptr(), in_place
    if fusion is None:
        return multiply(*addresses)
    distance = 0 if fusion.residual is None else fusion.residual.data_ptr() - y.data_ptr()
    multiply(*addresses, fusion.scale.data_ptr(), distance, fusion.rectifies)


def past_whole_vectors(rows: int, lanes: int, most: int) -> int:
    """The rows that are left after one or more whole vectors, if they are `most` or fewer."""
    odd = rows % lanes
    return odd if odd < rows and odd <= most else 0


def threads_worth(problem: Problem, operations: Work, batches: int) -> int:
    """How many threads are worth waking."""
    units = batches * ceil_div(problem.structure.shape[0], GROUP)
    instructions = 3 * sum(operations.values())
    if problem.quantize and problem.working_set > problem.cpu.caches.l3:  # it waits on memory
        instructions = max(instructions, problem.structure.nnz / CODES_FETCHED)
    return max(1, min(problem.threads, units, int(instructions / THREAD_WORTH)))


def too_empty(problem: Problem) -> str | None:
    """The refusal of a huge, nearly empty matrix by a layout that spends bytes on every zero."""
    if problem.weights > max(HUGE_WEIGHT, problem.structure.nnz * EMPTIEST):
        return "its tables grow with the shape, and this weight is huge and nearly empty"
    return None


def too_few_registers(problem: Problem) -> str | None:
    """The refusal by a backend that works in register tiles alone."""
    return None if problem.cpu.target.name == "avx512" else "needs AVX-512's 32 registers"
