"""The operation W · b, for a row-major b. Its rows are b's columns."""

from typing import Any

from .contract import Backend, Operation, Problem, Run, Work
from .counting import fresh_pages
from .transposing import TRANSPOSING, row_major


class Matmul(Operation):
    """A backend with a kernel for it has `bind_matmul`. For any other, b and y are transposed.

    Its `shape` is b's, less its height. It takes no bias.
    """

    def work(self, backend: Backend, problem: Problem, rows: int) -> list[tuple[str, Work]]:
        own = backend.priced_work(problem, rows)
        return own if hasattr(backend, "bind_matmul") else own + transposing_work(problem, rows)

    def bind(self, backend: Backend, stored: Any, problem: Problem, shape: Any) -> Run:
        if hasattr(backend, "bind_matmul"):
            return backend.bind_matmul(stored, problem, shape)
        run, n_out = backend.bind(stored, problem, shape), problem.structure.shape[0]
        if self.rows(shape) == 1:
            return lambda b, _: run(b.view(*shape, -1), None).view(n_out, *shape)
        return lambda b, _: row_major(run(row_major(b.T), None).T)

    def example(self, problem: Problem, rows: int) -> tuple[Any, tuple[int, ...]]:
        return (rows,), (problem.structure.shape[1], rows)


MATMUL = Matmul()


def transposing_work(problem: Problem, rows: int) -> list[tuple[str, Work]]:
    """What it takes to do one of x · Wᵀ and W · b by the other: a transpose before and after."""
    if rows == 1 or problem.gpu:
        return []
    sizes = [side * rows * problem.dtype.itemsize for side in problem.structure.shape]
    kind = "thin_bytes" if rows < 16 else "bytes"
    moved = {kind: sum(sizes), "fresh_bytes": sum(map(fresh_pages, sizes))}
    return [(TRANSPOSING, {"call": 1.0} | {k: n / problem.threads for k, n in moved.items()})]
