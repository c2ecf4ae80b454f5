"""`F.linear` on a plain tensor."""

from dataclasses import dataclass
from typing import ClassVar

import torch
import torch.nn.functional as F

from .contract import Backend, Layout, Problem, Run, Stored, Work
from .counting import beyond, library_work
from .source import Source

COPYING_ROWS = 64


@dataclass(frozen=True)
class Plain(Stored):
    tensor: torch.Tensor

    @property
    def nbytes(self) -> int:
        return self.tensor.nbytes

    def to_dense(self) -> torch.Tensor:
        return self.tensor.clone()


class DenseLayout(Layout):
    name = "dense"
    is_dense = True

    def nbytes(self, problem: Problem) -> int:
        return problem.dense_bytes

    def pack(self, source: Source, problem: Problem, rows: tuple[int, ...]) -> Plain:
        return Plain(source.matrix.to_dense())


class Dense(Backend):
    name = "dense"
    layout = DenseLayout()
    revision = 2
    added_work: ClassVar = {2: ("copies", "tall_copies")}

    def refusal(self, problem: Problem) -> str | None:
        return None  # a weight of any format has dense values

    def work(self, problem: Problem, rows: int) -> Work:
        work = library_work(problem, rows, problem.weights, problem.dense_bytes)
        if problem.gpu:
            return work
        # BLAS copies the weight into blocks at each call, at a cost that stops growing with the
        # rows. On Zen 3 that cost doubles once the outputs of so many rows have outgrown L2.
        first_rows = min(rows, COPYING_ROWS)
        copies = problem.weights * first_rows / problem.threads
        outputs = first_rows * problem.structure.shape[0] * 4
        is_tall = beyond(outputs, problem.cpu.caches.l2)
        return work | {"copies": copies, "tall_copies": copies * is_tall}

    def priced_work(self, problem: Problem, rows: int) -> list[tuple[str, Work]]:
        return [(self.name, self.work(problem, rows))]

    def bind_matmul(self, stored: Plain, problem: Problem, trailing: tuple[int, ...]) -> Run:
        weight = stored.tensor
        return lambda b, _: weight @ b

    def bind(self, stored: Plain, problem: Problem, leading: tuple[int, ...]) -> Run:
        weight, linear = stored.tensor, F.linear
        return lambda x, bias: linear(x, weight, bias)
