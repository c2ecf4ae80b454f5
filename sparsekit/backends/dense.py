"""`F.linear` on a plain tensor."""

from dataclasses import dataclass

import torch
import torch.nn.functional as F

from .contract import Backend, Layout, Problem, Run, Stored, Work
from .counting import library_work
from .source import Source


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

    def refusal(self, problem: Problem) -> str | None:
        return None  # a weight of any format has dense values

    def work(self, problem: Problem, rows: int) -> Work:
        return library_work(problem, rows, problem.weights, problem.dense_bytes)

    def bind(self, stored: Plain, problem: Problem, leading: tuple[int, ...]) -> Run:
        weight, linear = stored.tensor, F.linear
        return lambda x, bias: linear(x, weight, bias)
