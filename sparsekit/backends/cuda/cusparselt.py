"""2:4 weights on NVIDIA's cuSPARSELt, or on hipSPARSELt where torch is built with that.

Only the library's default algorithm is used. Its search for others ended the CUDA context with an
illegal instruction, on an H100 with cuSPARSELt 0.8.
"""

import functools

import torch
from torch import Tensor

from ...host import torch_private
from ...host.devices import Gpu
from ..contract import Problem, Run
from .semi_structured import Parts, SemiStructured, SemiStructuredLayout

COLUMNS_AT_ONCE = 1024  # in unpacking, which multiplies by an identity matrix

_home: list[torch.device] = []  # torch keeps one handle for each thread, whatever the device


class CusparseltLayout(SemiStructuredLayout):
    name = "cusparselt"
    multiples = 64, 64  # torch asks for 16; whole tiles of the library's cost little more

    def compress(self, padded: Tensor) -> Parts:
        made = torch.sparse.SparseSemiStructuredTensorCUSPARSELT.from_dense(padded)
        assert made.packed is not None
        return (made.packed,)

    def expand(self, parts: Parts, shape: tuple[int, int]) -> Tensor:
        width, dense = shape[1], parts[0].new_empty(shape)
        for left in range(0, width, COLUMNS_AT_ONCE):
            picker = dense.new_zeros(min(COLUMNS_AT_ONCE, width - left), width)
            picker.diagonal(left).fill_(1)
            dense[:, left : left + len(picker)] = self.product(parts)(picker, None).T
        return dense

    def product(self, parts: Parts) -> Run:
        return functools.partial(torch_private.cusparselt_product, *parts)


class Cusparselt(SemiStructured):
    name = "cusparselt"
    layout = CusparseltLayout()

    def trial_failure(self, problem: Problem) -> str | None:
        if _home and _home[0] != problem.device:
            return f"torch ties it to one GPU in a process, and here that is {_home[0]}"
        _home[:] = [problem.device]
        return super().trial_failure(problem)

    def unsupported(self, gpu: Gpu) -> str | None:
        if not gpu.has_cusparselt:
            return "this build of torch has no cuSPARSELt"
        if gpu.capability < (8, 0) and not gpu.is_rocm:
            major, minor = gpu.capability
            return f"needs compute capability 8.0, and {gpu.name} has {major}.{minor}"
        return None
