"""2:4 weights on NVIDIA's cuSPARSELt, or on hipSPARSELt where torch is built with that."""

import contextlib
from collections.abc import Hashable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from ...host.devices import Gpu
from ...host.timing import Timer
from ..contract import Problem
from .semi_structured import SemiStructured, SemiStructuredLayout

COLUMNS_AT_ONCE = 1024  # in unpacking, which multiplies by an identity matrix

_home: list[torch.device] = []  # torch keeps one handle for each thread, whatever the device
_algorithms: dict[Hashable, int] = {}  # so that a model's like layers share one search


class CusparseltLayout(SemiStructuredLayout):
    name = "cusparselt"
    multiples = 64, 64  # torch asks for 16; whole tiles of the library's cost little more

    def compress(self, padded: Tensor) -> Any:
        return torch.sparse.SparseSemiStructuredTensorCUSPARSELT.from_dense(padded)

    def expand(self, tensor: Any) -> Tensor:
        width = tensor.shape[1]
        dense = tensor.packed.new_empty(tensor.shape)
        for left in range(0, width, COLUMNS_AT_ONCE):
            count = min(COLUMNS_AT_ONCE, width - left)
            dense[:, left : left + count] = F.linear(_picker(tensor, count, left), tensor).T
        return dense

    def tune(self, tensor: Any, problem: Problem, rows: int, may_time: bool) -> Any:
        """An algorithm is known to be valid only for the shapes that it was found for."""
        key = problem.device, tensor.dtype, tuple(tensor.shape), rows
        if may_time and key not in _algorithms:
            _algorithms[key] = _search(tensor, rows)
        return _using(tensor, _algorithms.get(key, 0))


def _picker(tensor: Any, rows: int, left: int = 0) -> Tensor:
    """An input whose product is the weight's own columns, from `left` on, and so is exact."""
    x = tensor.packed.new_zeros(rows, tensor.shape[1])
    x.diagonal(left).fill_(1)
    return x


def _using(tensor: Any, algorithm: int) -> Any:
    twin = tensor.detach()
    twin.alg_id_cusparselt = algorithm
    return twin


def _search(tensor: Any, rows: int) -> int:
    """The fastest algorithm, if torch can look for it and it gives the usual one's answers."""
    x, ones = _picker(tensor, rows), tensor.packed.new_ones(tensor.shape[0])
    transposes = torch.__version__ >= "2.13"  # as torch's own call does
    with contextlib.suppress(AttributeError, RuntimeError, TypeError):
        search = torch._C._cusparselt.mm_search  # type: ignore[attr-defined]
        found = search(tensor.packed.clone(), x.T, None, None, None, transposes)[0]
        twin = _using(tensor, found)
        if all(torch.equal(F.linear(x, twin, b), F.linear(x, tensor, b)) for b in (None, ones)):
            calls = {0: lambda: F.linear(x, tensor), found: lambda: F.linear(x, twin)}
            # The search may have counted on settings that torch's tensors cannot pass on.
            timings = Timer(5, 0.001, 0).on(tensor.device).race(calls)
            return min(timings, key=lambda algorithm: timings[algorithm].seconds)
    return 0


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
            return "needs compute capability 8.0, and {} has {}.{}".format(
                gpu.name, *gpu.capability
            )
        return None
