"""torch's own CSR matmul."""

import contextlib
import functools
from collections.abc import Sequence
from dataclasses import dataclass
from typing import ClassVar

import torch

from ..host.concurrency import in_new_thread
from ..host.quiet import quietly
from ..weights.matrix import DenseMatrix, dtype_name, from_raw_bits
from .contract import Backend, Layout, Problem, Run, Stored, Work, cpu_only, is_beyond_layers
from .counting import DEVICE_KINDS, library_work
from .csr_counting import TORCH_MATMUL, csr_bytes, csr_work, gpu_csr_work
from .cuda import pieces, trial
from .matmul import MATMUL, transposing_work
from .source import WIDEST, Source


@dataclass(frozen=True)
class Compressed(Stored):
    tensor: torch.Tensor
    pieces: tuple[torch.Tensor, ...] = ()  # for `triton_csr`, if it can take the weight

    @property
    def arrays(self) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor]:
        """The offsets, the columns and the values."""
        return self.tensor.crow_indices(), self.tensor.col_indices(), self.tensor.values()

    @property
    def tensors(self) -> Sequence[torch.Tensor]:
        return *self.arrays, *self.pieces

    def to_dense(self) -> torch.Tensor:
        """Assign the values into zeros. torch's own way adds, which on a GPU flushes subnormals."""
        csr, values = self.tensor, self.tensor.values()
        rows = torch.repeat_interleave(csr.crow_indices().diff(), output_size=len(values))
        return values.new_zeros(csr.shape).index_put_(
            (rows.long(), csr.col_indices().long()), values
        )

    def to_tensor(self) -> torch.Tensor:
        return self.to_sparse()

    def to_sparse(self) -> torch.Tensor:
        return self.tensor.to_sparse_coo()

    def refilled(self, values: torch.Tensor, nnz: int) -> "Compressed | None":
        offsets, columns, _ = self.arrays
        found = values[torch.repeat_interleave(offsets.diff(), output_size=nnz), columns]
        if not found.all():
            return None
        return Compressed(csr_tensor(offsets, columns, found, (len(values), values.shape[1])))


class CsrLayout(Layout):
    name = "csr"
    skips_zeros = True

    def nbytes(self, problem: Problem) -> int:
        tables = 12 * (problem.structure.shape[0] + problem.structure.nnz // pieces.PIECE)
        return csr_bytes(problem) + tables * is_a_gpus_matrix(problem)

    def pack(self, source: Source, problem: Problem, rows: tuple[int, ...]) -> Compressed:
        silence_notices()
        matrix = source.matrix
        if problem.gpu and isinstance(matrix, DenseMatrix):
            made = matrix.tensor.to_sparse_csr()  # where it is
            offsets, columns, values = made.crow_indices(), made.col_indices(), made.values()
        else:
            csr = source.csr
            offsets, columns = torch.from_numpy(csr.offsets), torch.from_numpy(csr.columns)
            values = from_raw_bits(csr.values.copy(), problem.dtype).to(problem.device)
        offsets, columns = (each.to(problem.device, torch.int32) for each in (offsets, columns))
        tables = pieces.cut(offsets) if is_a_gpus_matrix(problem) else ()
        return Compressed(csr_tensor(offsets, columns, values, matrix.shape), tables)

    def assembled(
        self, tensors: Sequence[torch.Tensor], metadata: None, problem: Problem
    ) -> Stored:
        offsets, columns, values, *tables = tensors
        return Compressed(csr_tensor(offsets, columns, values, problem.structure.shape), (*tables,))


def is_a_gpus_matrix(problem: Problem) -> bool:
    """Whether it is the kind of weight that both CSR backends take on a GPU, and are priced for."""
    return problem.gpu is not None and problem.is_matrix and problem.dtype is torch.float32


def too_large(problem: Problem) -> str | None:
    if max(problem.structure.nnz, *problem.structure.shape) > WIDEST:
        return f"its 32-bit indices stop at {WIDEST:,} rows, columns and non-zeros"
    return None


class TorchCsr(Backend):
    name = "torch_csr"
    layout = CsrLayout()
    revision = 2
    added_work: ClassVar = {2: DEVICE_KINDS}

    def refusal(self, problem: Problem) -> str | None:
        if refusal := super().refusal(problem) or too_large(problem):
            return refusal
        if problem.gpu is None:
            return cpu_only(problem) or _missing(problem.dtype)
        if problem.dtype is torch.bfloat16 and problem.gpu.capability < (8, 0):
            return "cuSPARSE needs compute capability 8.0 for bfloat16"
        return trial.failure(self, problem)

    def work(self, problem: Problem, rows: int) -> Work:
        work = library_work(problem, rows, problem.structure.nnz, self.layout.nbytes(problem))
        threads = 1 if problem.gpu else problem.threads
        return work | {"weight_rows": problem.structure.shape[0] / threads}

    def priced_work(self, problem: Problem, rows: int) -> list[tuple[str, Work]]:
        """Its own prices are from layers' weights, and say nothing of a large matrix's misses."""
        if is_a_gpus_matrix(problem):
            return [(TORCH_MATMUL, gpu_csr_work(problem, rows, rows))]
        is_like_a_layer = problem.operation is not MATMUL and not is_beyond_layers(problem)
        if is_like_a_layer or problem.gpu or problem.dtype.itemsize == 2:
            return [(self.name, self.work(problem, rows))]
        own = [(TORCH_MATMUL, csr_work(problem, rows, problem.threads))]
        return own if problem.operation is MATMUL else own + transposing_work(problem, rows)

    def bind_matmul(self, stored: Compressed, problem: Problem, trailing: tuple[int, ...]) -> Run:
        weight, shape = stored.tensor, (problem.structure.shape[0], *trailing)
        if problem.dtype.itemsize > 2 and not trailing:
            return lambda b, _: torch.mv(weight, b)
        if problem.gpu and problem.dtype.itemsize > 2 and trailing == (1,):
            return lambda b, _: times(weight, b)
        if trailing and (problem.gpu or problem.dtype.itemsize > 2):
            return lambda b, _: torch.mm(weight, b).contiguous()
        return lambda b, _: _multiply(weight, b.view(len(b), -1).T).T.contiguous().view(shape)

    def bind(self, stored: Compressed, problem: Problem, leading: tuple[int, ...]) -> Run:
        weight, (n_out, n_in) = stored.tensor, problem.structure.shape

        def run(x: torch.Tensor, bias: torch.Tensor | None) -> torch.Tensor:
            y = _multiply(weight, x.view(-1, n_in)).contiguous()
            return (y if bias is None else y.add_(bias)).view(*leading, n_out)

        return run


def times(weight: torch.Tensor, b: torch.Tensor) -> torch.Tensor:
    """`weight @ b` on a GPU. For one column, cuSPARSE's product with a vector is the faster."""
    if b.shape[1] == 1 and b.itemsize > 2:
        return torch.mv(weight, b.view(-1)).view(-1, 1)
    return torch.mm(weight, b)


def _multiply(weight: torch.Tensor, x: torch.Tensor) -> torch.Tensor:
    if not x.is_cpu:
        return times(weight, x.T.contiguous()).T
    if x.element_size() == 2:  # plain matmul refuses these; this form sums in float32
        return torch.sparse.mm(weight, x.T.contiguous(), "sum").T
    return (weight @ x[0])[None] if len(x) == 1 else (weight @ x.T.contiguous()).T


def csr_tensor(
    offsets: torch.Tensor, columns: torch.Tensor, values: torch.Tensor, shape: tuple[int, int]
) -> torch.Tensor:
    """Make a CSR tensor without checking its indices, which the caller knows to be sound."""
    with torch.inference_mode(False):  # or its parts could not be read outside that mode
        offsets, columns, values = (
            each.clone() if each.is_inference() else each for each in (offsets, columns, values)
        )
        return torch.sparse_csr_tensor(
            offsets, columns, values, shape, device=values.device, check_invariants=False
        )


def silence_notices() -> None:
    """Use up torch's once-only notices about CSR, which are not for our users."""
    _missing(torch.float32)


@functools.cache
def _missing(dtype: torch.dtype) -> str | None:
    """Why this build of torch cannot multiply CSR in a dtype. Builds without MKL differ."""
    if in_new_thread(lambda: _multiplies(dtype)):  # where no mode of the caller's can spoil it
        return None
    return f"this build of torch has no {dtype_name(dtype)} CSR matmul"


def _multiplies(dtype: torch.dtype) -> bool:
    """Try a small product. This also uses up torch's once-only notices that CSR is in beta."""
    with quietly(), contextlib.suppress(RuntimeError):
        indices = torch.arange(3, dtype=torch.int32, device="cpu")
        x = torch.tensor([[1, 2], [3, 4]], dtype=dtype, device="cpu")
        weight = csr_tensor(indices, indices[:2], x.new_ones(2), (2, 2))
        return all(torch.equal(_multiply(weight, part), part) for part in (x, x[:1]))
    return False
