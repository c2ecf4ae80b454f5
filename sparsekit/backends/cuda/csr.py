"""Our own CSR kernel, for a float32 sparse matrix times a few or many columns."""

import functools
import math

import torch
from torch import Tensor

from ...errors import KernelError
from ...host import devices
from ...kernels.cpu.frame.blocks import ceil_div, round_up
from ...weights.formats import FORMATS
from ...weights.matrix import DenseMatrix
from ..contract import Backend, Problem, Run, Work
from ..csr_counting import gpu_csr_work
from ..source import WIDEST, Source, warn_of_failure
from ..torch_csr import Compressed, TorchCsr, too_large
from . import launching, trial
from .launching import ALIGNED, Variant
from .semi_structured import ALIGNMENT, padded

WIDEST_TILE = 128  # columns of b for one program
TRIAL_SHAPE = (37, 5000)  # its longest row takes two trips to add up

_TORCH = TorchCsr()


def variants(columns: int) -> tuple[Variant, Variant]:
    """The two launches' kernels, for a b of this width."""
    tile, vector = _tile(columns), 1 if columns % 4 else 4
    entries = 4 if tile <= 32 else 1
    types = "*fp32" + ALIGNED, "*fp32" + ALIGNED, "*i32", "*i32", "*fp32", "i32", "i32"
    first = max(512 // (entries * tile), 1), entries, tile, vector, False
    second = max(64 // tile, 1), 32, tile, vector, True
    return Variant("csr", "product", types, first, 4), Variant("csr", "product", types, second, 4)


def _tile(columns: int) -> int:
    return min(1 << (columns - 1).bit_length(), WIDEST_TILE)


def _bound(stored: Compressed, columns: int) -> Run:
    """The product with a contiguous b, as a matrix."""
    (height, _), device, launches = stored.tensor.shape, stored.tensor.device, []
    for variant, pieces in zip(variants(columns), stored.pieces, strict=True):
        (at_once, _, tile, vector, _), count = variant.constants, pieces.shape[1]
        if programs := ceil_div(count, at_once) * ceil_div(columns, tile):
            arguments = pieces, *stored.arrays[1:], count, columns // vector
            launches.append(launching.bind(variant, device, programs, *arguments))
    with_spares = stored.pieces[0].shape[1] + stored.pieces[1].shape[1]

    def run(b: Tensor, _bias: Tensor | None, _keeps_alive: object = stored) -> Tensor:
        if b.data_ptr() % ALIGNMENT:
            b = padded(b.detach(), b.shape)
        y = b.new_empty(with_spares, columns)
        for launch, source in zip(launches, (b, y), strict=False):
            launch(source.data_ptr(), y.data_ptr())
        return y[:height]

    return run


def _fault(columns: int, problem: Problem) -> str | None:
    launching.load(variants(columns), problem.device)
    weight, x, _ = trial.operands(trial.uneven_mask(TRIAL_SHAPE), columns)
    source = Source(DenseMatrix(weight.to(problem.device, problem.dtype)), may_time=False)
    run = _bound(_TORCH.layout.pack(source, problem, ()), columns)
    y = run(x.T.contiguous().to(problem.device, problem.dtype), None)
    is_right = torch.equal(y.cpu().double(), weight.double() @ x.double().T)
    return None if is_right else "its product differs from the dense one"


class TritonCsr(Backend):
    name = "triton_csr"
    layout = TorchCsr.layout
    formats = (FORMATS["float32"],)

    def refusal(self, problem: Problem) -> str | None:
        if problem.gpu is None:
            return devices.refusal(problem.device)
        if reason := launching.unsupported(problem.gpu) or super().refusal(problem):
            return reason
        if not problem.is_matrix:
            return "takes only a weight that arrived as a sparse matrix"
        if problem.structure.nnz + problem.structure.shape[0] > WIDEST - WIDEST_TILE * 32:
            return f"its 32-bit indices stop short of {WIDEST:,} rows and non-zeros together"
        return too_large(problem)

    def work(self, problem: Problem, rows: int) -> Work:
        work = gpu_csr_work(problem, rows, round_up(rows, _tile(rows)))
        return work | {
            "unaligned_products": problem.structure.nnz * rows * bool(rows % 4 and rows > 4)
        }

    def bind_matmul(self, stored: Compressed, problem: Problem, trailing: tuple[int, ...]) -> Run:
        """A width's variants are tried when it first comes, and cuSPARSE stands in if they fail."""
        columns = math.prod(trailing)
        if devices.is_capturing(problem.device):  # a trial would have to wait for the device
            return _TORCH.bind_matmul(stored, problem, trailing)
        tried = min(columns, WIDEST_TILE + 4 + columns % 4)
        try:
            attempt = functools.partial(_fault, tried, problem)
            trial.require(self.name, variants(columns), problem.device, attempt)
        except KernelError as error:
            warn_of_failure(error)
            return _TORCH.bind_matmul(stored, problem, trailing)
        run = _bound(stored, columns)
        return run if trailing == (columns,) else lambda b, _: run(b, None).view(-1, *trailing)

    def bind(self, stored: Compressed, problem: Problem, leading: tuple[int, ...]) -> Run:
        rows, (n_out, n_in) = math.prod(leading), problem.structure.shape
        multiply = self.bind_matmul(stored, problem, (rows,))

        def run(x: Tensor, bias: Tensor | None) -> Tensor:
            y = multiply(x.view(rows, n_in).T.contiguous(), None).T.contiguous()
            return (y if bias is None else y.add_(bias)).view(*leading, n_out)

        return run
