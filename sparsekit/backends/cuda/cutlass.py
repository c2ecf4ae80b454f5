"""2:4 weights on CUTLASS's sparse tensor-core kernels."""

import functools

import torch

from ...host import torch_private
from ...host.devices import Gpu
from ..contract import Run
from .semi_structured import Parts, SemiStructured, SemiStructuredLayout


class CutlassLayout(SemiStructuredLayout):
    name = "cutlass"
    multiples = 32, 64

    def compress(self, padded: torch.Tensor) -> Parts:
        made = torch.sparse.SparseSemiStructuredTensorCUTLASS.from_dense(padded)
        assert made.packed is not None and made.meta is not None
        return made.packed, made.meta

    def expand(self, parts: Parts, shape: tuple[int, int]) -> torch.Tensor:
        kind, (values, positions) = torch.sparse.SparseSemiStructuredTensorCUTLASS, parts
        return kind(torch.Size(shape), values, positions, None, None, None).to_dense()

    def product(self, parts: Parts) -> Run:
        return functools.partial(torch_private.cutlass_product, *parts)


class Cutlass(SemiStructured):
    name = "cutlass"
    layout = CutlassLayout()
    format_note = " (CUTLASS's float32 pattern is 1:2, not 2:4)"

    def unsupported(self, gpu: Gpu) -> str | None:
        if gpu.is_rocm or gpu.system == "win32":
            return f"torch is built without it {'for ROCm' if gpu.is_rocm else 'on Windows'}"
        if gpu.capability[0] != 8:
            major, minor = gpu.capability
            instead = "; use cusparselt" if major > 8 else ""
            return f"needs compute capability 8.x, and {gpu.name} has {major}.{minor}{instead}"
        return None
