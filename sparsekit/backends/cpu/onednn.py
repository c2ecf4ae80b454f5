"""oneDNN's matmul, on a weight that is reordered once beforehand."""

import functools
import math
from collections.abc import Sequence
from dataclasses import dataclass

import torch

from ...host import torch_private
from ...host.concurrency import in_new_thread
from ...weights.matrix import dtype_name
from ..contract import Backend, Layout, Problem, Run, Stored, Work, cpu_only, matrices_only
from ..counting import library_work
from ..source import Source

_TRIED = 64  # the side of a trial weight, large enough to get the kernels that real ones do


@dataclass(frozen=True)
class Reordered(Stored):
    tensor: torch.Tensor  # opaque

    @property
    def tensors(self) -> Sequence[torch.Tensor]:
        return [self.tensor]

    @property
    def nbytes(self) -> int:
        return torch_private.onednn_nbytes(self.tensor)

    def to_dense(self) -> torch.Tensor:
        return self.tensor.to_dense()


class OneDnnLayout(Layout):
    name = "onednn"
    is_dense = True

    def nbytes(self, problem: Problem) -> int:
        return problem.dense_bytes

    def pack(self, source: Source, problem: Problem, rows: tuple[int, ...]) -> Reordered:
        matrix = source.matrix
        dense = matrix.readable()
        return Reordered(torch_private.onednn_reorder(row_major(dense), max(rows)))

    def assembled(
        self, tensors: Sequence[torch.Tensor], metadata: None, problem: Problem
    ) -> Stored:
        return Reordered(*tensors)


class DensePacked(Backend):
    name = "dense_packed"
    layout = OneDnnLayout()

    def refusal(self, problem: Problem) -> str | None:
        if problem.weights == 0:
            return "oneDNN cannot reorder a weight with no elements"
        if problem.is_frozen:
            return "a frozen layer holds plain tensors, and oneDNN's are opaque"
        refusal = super().refusal(problem) or cpu_only(problem) or matrices_only(problem)
        return refusal or _missing(problem.dtype)

    def work(self, problem: Problem, rows: int) -> Work:
        return library_work(problem, rows, problem.weights, problem.dense_bytes)

    def bind(self, stored: Reordered, problem: Problem, leading: tuple[int, ...]) -> Run:
        weight, multiply = stored.tensor, torch_private.onednn_operator()
        n_out, n_in = problem.structure.shape

        rows = math.prod(leading)

        def run(x: torch.Tensor, bias: torch.Tensor | None) -> torch.Tensor:
            if x.stride() == (n_in, 1) and len(leading) == 1:
                return multiply(x, weight, bias, "none", [], "")
            flat = x.view(-1).view(rows, n_in)
            return multiply(flat, weight, bias, "none", [], "").view(*leading, n_out)

        return run


def row_major(matrix: torch.Tensor) -> torch.Tensor:
    """The matrix as a contiguous one, with the usual stride even in a dimension of size 1.

    torch ignores that stride, but oneDNN reads it.
    """
    return matrix.contiguous().view(-1).view(matrix.shape)


@functools.cache
def _missing(dtype: torch.dtype) -> str | None:
    """Why oneDNN cannot multiply in a dtype. Support differs by build, by CPU and by setting."""
    try:
        if in_new_thread(lambda: _is_exact(dtype)):  # where no mode of the caller's can spoil it
            return None
    except (AttributeError, RuntimeError):
        return f"oneDNN has no {dtype_name(dtype)} matmul on this CPU and build of torch"
    return f"oneDNN rounds a {dtype_name(dtype)} weight here, as DNNL_DEFAULT_FPMATH_MODE can ask"


def _is_exact(dtype: torch.dtype) -> bool:
    """Whether values that need every bit of the dtype come through packing and a product."""
    weight = torch.full((_TRIED, _TRIED), 1 + torch.finfo(dtype).eps, dtype=dtype, device="cpu")
    identity = torch.eye(_TRIED, dtype=dtype, device="cpu")
    reordered = Reordered(torch_private.onednn_reorder(weight, _TRIED))
    product = torch_private.onednn_operator()(identity, reordered.tensor, None, "none", [], "")
    is_kept = reordered.nbytes > 0 and torch.equal(reordered.to_dense(), weight)
    return is_kept and torch.equal(product, weight)
