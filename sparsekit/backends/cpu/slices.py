"""The numba kernel for a sparse matrix times a vector, on sliced ELLPACK."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from ...kernels.cpu.slices import layout, spmv
from ...kernels.cpu.slices.layout import HEIGHT, Sliced, Slices
from ...weights.formats import FORMATS
from ...weights.matrix import dtype_name
from ...weights.memory import maker
from ..contract import OWN_MATMUL, Layout, Problem, Stored, Work, unless_a_matrix
from ..counting import traffic
from ..csr_counting import csr_work
from ..matmul import transposing_work
from ..source import Source, runtime
from ..transposing import row_major
from .arrays import coo_tensor
from .csr import NumbaCsr

# What these cost, as a share of their cost in CSR. From Zen 5.
SORTED_ROW, SORTED_ENTRY, BAND_ENTRY = 0.5, 0.75, 0.25


@dataclass(frozen=True)
class SlicedMatrix(Stored):
    sliced: Sliced
    shape: tuple[int, int]
    dtype: torch.dtype

    @property
    def tensors(self) -> Sequence[Tensor]:
        return [torch.from_numpy(array) for kind in self.sliced for array in kind]

    def to_dense(self) -> Tensor:
        return self.to_sparse().to_dense()

    def to_tensor(self) -> Tensor:
        return self.to_sparse()

    def to_sparse(self) -> Tensor:
        rows, columns, bits = layout.entries(self.sliced)
        return coo_tensor(rows, columns, bits, self.shape, self.dtype)


class SlicesLayout(Layout):
    name = "slices"
    skips_zeros = True

    def nbytes(self, problem: Problem) -> int:
        structure, scattered = problem.structure, 1 - problem.spread.banded
        indices = (structure.nnz + structure.shape[0]) * (
            scattered + problem.spread.banded / HEIGHT
        )
        return round(
            structure.nnz * problem.format.value_bytes + 4 * indices + structure.shape[0] / 2
        )

    def pack(self, source: Source, problem: Problem, rows: tuple[int, ...]) -> SlicedMatrix:
        sliced = layout.pack(source.csr, runtime())
        return SlicedMatrix(sliced, problem.structure.shape, problem.dtype)

    def assembled(self, tensors: Sequence[Tensor], metadata: None, problem: Problem) -> Stored:
        arrays = (tensor.numpy() for tensor in tensors)
        kinds = (Slices(*(next(arrays) for _ in Slices._fields)) for _ in Sliced._fields)
        return SlicedMatrix(Sliced(*kinds), problem.structure.shape, problem.dtype)


class NumbaSlices(NumbaCsr):
    """It does CSR's kinds of work, in other amounts, and so shares its prices."""

    name = "numba_slices"
    layout = SlicesLayout()
    formats = (FORMATS["float32"], FORMATS["float64"])
    priced_as = OWN_MATMUL

    def refusal(self, problem: Problem) -> str | None:
        return super().refusal(problem) or unless_a_matrix(problem)

    def work(self, problem: Problem, rows: int) -> Work:
        (n_out, n_in), nnz, banded = (
            problem.structure.shape,
            problem.structure.nnz,
            problem.spread.banded,
        )
        parts = min(layout.count_units(n_out, nnz), problem.threads)
        in_csr = csr_work(problem, 1, parts)
        work = {kind: n * (1 - banded) for kind, n in in_csr.items() if "fetches" in kind}
        entries = nnz * (SORTED_ENTRY * (1 - banded) + BAND_ENTRY * banded)
        work["lone_entries"] = max(entries / parts, problem.spread.longest_row)  # which is not cut
        work["lone_weight_rows"] = in_csr["lone_weight_rows"] * SORTED_ROW * (1 - banded)
        vectors = (n_out + min(n_in, nnz)) * problem.dtype.itemsize
        work |= traffic(problem, self.layout.nbytes(problem) + vectors, parts)
        work |= {kind: in_csr[kind] for kind in ("fresh_bytes", "call", "launch")}
        return {kind: count * rows for kind, count in work.items()}

    def priced_work(self, problem: Problem, rows: int) -> list[tuple[str, Work]]:
        return [(OWN_MATMUL, self.work(problem, rows)), *transposing_work(problem, rows)]

    def summing(
        self, stored: SlicedMatrix, problem: Problem, columns: int, shape: tuple[int, ...]
    ) -> Callable[..., Tensor]:
        multiply = spmv.bind(runtime(), stored.sliced, dtype_name(problem.dtype))
        empty = maker(shape if columns == 1 else shape[::-1], problem.dtype)

        def for_one(b: Tensor, _bias: None = None, _keeps_alive: object = stored) -> Tensor:
            y = empty()
            multiply(b.data_ptr(), y.data_ptr())
            return y

        def for_each(b: Tensor, _bias: None = None, _keeps_alive: object = stored) -> Tensor:
            y = empty()
            for column, sums in zip(row_major(b.T), y, strict=True):
                multiply(column.data_ptr(), sums.data_ptr())
            return row_major(y.T)

        return for_one if columns == 1 else for_each

    def load(self, problem: Problem) -> None:
        spmv.load(runtime(), dtype_name(problem.dtype))
