"""A weight in one of the numba kernels' layouts, and the vector layer that reads it."""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from types import ModuleType
from typing import Any

import numpy as np
import torch

from ...errors import KernelError
from ...kernels.cpu.dense import zeros
from ...kernels.cpu.jit.target import PRECISIONS
from ...kernels.cpu.simd.bfloat16_pairs import fastest_simd, has_subnormals
from ...kernels.cpu.simd.floats import Simd
from ...weights.matrix import dtype_name, from_raw_bits, raw_bits
from ...weights.memory import zeroed
from ..contract import Cpu, Layout, Problem, Stored
from ..source import runtime, warn_of_failure


@dataclass(frozen=True)
class Arrays(Stored):
    """A weight in one of the layouts of `kernels`."""

    fields: Any
    dtype: torch.dtype
    module: ModuleType  # which has `unpack`, `entries` and `refilled`
    notes_subnormals: bool = False

    def ready_for(self, problem: Problem) -> "Arrays":
        """These arrays, with a note of any subnormal value if bfloat16 dot products will run."""
        takes_pairs = fastest_simd_for(problem).per_lane > 1
        return dataclasses.replace(self, notes_subnormals=takes_pairs)._holding(self.fields)

    def _holding(self, fields: Any) -> "Arrays":
        if self.notes_subnormals:
            fields = fields._replace(subnormals=int(has_subnormals(fields.values)))
        return dataclasses.replace(self, fields=fields)

    @property
    def tensors(self) -> Sequence[torch.Tensor]:
        """Each array, as bytes."""
        arrays = (each for each in self.fields if isinstance(each, np.ndarray))
        return [torch.from_numpy(each.reshape(-1).view(np.uint8)) for each in arrays]

    @property
    def metadata(self) -> Any:
        """Each field's number, or its array's type and shape."""
        return [
            (each.dtype.str, each.shape) if isinstance(each, np.ndarray) else int(each)
            for each in self.fields
        ]

    def to_dense(self) -> torch.Tensor:
        dense = zeroed(self.fields[:2], self.dtype)
        if dense.numel() == 0:
            return dense
        bits = raw_bits(dense)
        try:
            self.module.unpack(self.fields, bits, runtime())
        except KernelError as error:  # this is the only copy of the values, so it must not fail
            warn_of_failure(error)
            rows, columns, values = self.module.entries(self.fields)
            bits[rows, columns] = values
        return dense

    def to_sparse(self) -> torch.Tensor:
        rows, columns, bits = self.module.entries(self.fields)
        return coo_tensor(rows, columns, bits, self.fields[:2], self.dtype)

    def refilled(self, values: torch.Tensor, nnz: int) -> "Arrays | None":
        fields = self.module.refilled(self.fields, raw_bits(values), runtime())
        is_whole = zeros.count_nonzeros(fields.values, runtime()) == nnz
        return self._holding(fields) if is_whole else None


def coo_tensor(
    rows: np.ndarray, columns: np.ndarray, bits: np.ndarray, shape: Any, dtype: torch.dtype
) -> torch.Tensor:
    indices, values = torch.from_numpy(np.stack([rows, columns])), from_raw_bits(bits.copy(), dtype)
    return torch.sparse_coo_tensor(indices, values, shape, device="cpu", check_invariants=False)


class ArraysLayout(Layout):
    """A layout that `Arrays` holds."""

    stored_type: type[Arrays] = Arrays
    fields_type: Any  # its named tuple
    module: ModuleType

    def holding(self, fields: Any, problem: Problem) -> Arrays:
        return self.stored_type(fields, problem.dtype, self.module)

    def assembled(self, tensors: Sequence[torch.Tensor], metadata: Any, problem: Problem) -> Arrays:
        arrays = (tensor.numpy() for tensor in tensors)
        fields = [
            each if isinstance(each, int) else np.ndarray(each[1], each[0], next(arrays))
            for each in metadata
        ]
        return self.holding(self.fields_type(*fields), problem)


def simd_for(problem: Problem) -> Simd:
    return _simd(problem.cpu, problem.dtype)


def fastest_simd_for(problem: Problem) -> Simd:
    """The vector layer of a kernel that uses bfloat16 dot products where they pay."""
    return _simd(problem.cpu, problem.dtype, fastest_simd)


@functools.cache
def _simd(cpu: Cpu, dtype: torch.dtype, make: Callable[..., Simd] = Simd) -> Simd:
    return make(cpu.target, PRECISIONS[dtype_name(dtype)])
