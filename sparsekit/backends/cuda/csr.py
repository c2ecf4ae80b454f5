"""Our own CSR kernel, for a float32 sparse matrix times a few or many columns."""

import math
from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from ...errors import KernelError
from ...host import devices
from ...kernels.cpu.frame.blocks import ceil_div, round_up
from ...weights.formats import FORMATS
from ..contract import Backend, Problem, Run, Work, unless_a_matrix
from ..csr_counting import gpu_csr_work
from ..source import WIDEST, warn_of_failure
from ..torch_csr import Compressed, TorchCsr, too_large
from . import launching, pieces, trial
from .launching import ALIGNED, Variant
from .semi_structured import ALIGNMENT, padded

WIDEST_TILE = 128  # columns of b for one program
TRIAL_SHAPE = (37, 5000)  # its longest row takes two trips to add up
MOST_ITEMS = WIDEST - WIDEST_TILE * 32  # rows and entries together

Product = Callable[[Tensor, Tensor], Tensor]  # takes the values and b, both contiguous

_TORCH = TorchCsr()


def variants(columns: int) -> tuple[Variant, Variant]:
    """The two launches' kernels, for a b of this width."""
    tile, vector = _tile(columns), 1 if columns % 4 else 4
    entries = 4 if tile <= 32 else 1
    types = "*fp32" + ALIGNED, "*fp32" + ALIGNED, "*fp32", "*i32", "*i32", "i32", "i32"
    first = max(512 // (entries * tile), 1), entries, tile, vector, False
    second = max(64 // tile, 1), 32, tile, vector, True
    return Variant("csr", "product", types, first, 4), Variant("csr", "product", types, second, 4)


def _tile(columns: int) -> int:
    return min(1 << (columns - 1).bit_length(), WIDEST_TILE)


def bound(indices: Tensor, tables: Sequence[Tensor], height: int, columns: int) -> Product:
    """The product of a pattern that `pieces.cut` made these tables for. `is_sound` must be true."""
    launches = []
    for variant, table in zip(variants(columns), tables, strict=True):
        (at_once, _, tile, vector, _), count = variant.constants, table.shape[1]
        if programs := ceil_div(count, at_once) * ceil_div(columns, tile):
            arguments = table, indices, count, columns // vector
            launches.append(launching.bind(variant, indices.device, programs, *arguments))
    with_spares = tables[0].shape[1] + tables[1].shape[1]

    def run(values: Tensor, b: Tensor, _keeps_alive: object = (indices, tables)) -> Tensor:
        if b.data_ptr() % ALIGNMENT:
            b = padded(b.detach(), b.shape)
        y = b.new_empty(with_spares, columns)
        for launch, source in zip(launches, (b, y), strict=False):
            launch(source.data_ptr(), y.data_ptr(), values.data_ptr())
        return y if with_spares == height else y[:height]

    return run


def is_sound(columns: int, device: torch.device) -> bool:
    """Whether a width's variants pass their trial. The first answer waits for the device."""
    tried = min(columns, WIDEST_TILE + 4 + columns % 4)
    try:
        trial.require(TritonCsr.name, variants(columns), device, lambda: _fault(tried, device))
    except KernelError as error:
        warn_of_failure(error)
        return False
    return True


def _fault(columns: int, device: torch.device) -> str | None:
    launching.load(variants(columns), device)
    weight, x, _ = trial.operands(trial.uneven_mask(TRIAL_SHAPE), columns)
    csr = weight.to(device, torch.float32).to_sparse_csr()
    run = bound(csr.col_indices().int(), pieces.cut(csr.crow_indices()), len(weight), columns)
    y = run(csr.values(), x.T.contiguous().to(device, torch.float32))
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
        if problem.structure.nnz + problem.structure.shape[0] > MOST_ITEMS:
            return f"its 32-bit indices stop short of {WIDEST:,} rows and non-zeros together"
        return unless_a_matrix(problem) or too_large(problem)

    def work(self, problem: Problem, rows: int) -> Work:
        work = gpu_csr_work(problem, rows, round_up(rows, _tile(rows)))
        return work | {
            "unaligned_products": problem.structure.nnz * rows * bool(rows % 4 and rows > 4)
        }

    def bind_matmul(self, stored: Compressed, problem: Problem, trailing: tuple[int, ...]) -> Run:
        """A width's variants are tried when it first comes, and cuSPARSE stands in if they fail."""
        columns = math.prod(trailing)
        if devices.is_capturing(problem.device) or not is_sound(columns, problem.device):
            return _TORCH.bind_matmul(stored, problem, trailing)
        _, indices, values = stored.arrays
        run = bound(indices, stored.pieces, problem.structure.shape[0], columns)
        if trailing == (columns,):
            return lambda b, _: run(values, b)
        return lambda b, _: run(values, b).view(-1, *trailing)

    def bind(self, stored: Compressed, problem: Problem, leading: tuple[int, ...]) -> Run:
        rows, (n_out, n_in) = math.prod(leading), problem.structure.shape
        multiply = self.bind_matmul(stored, problem, (rows,))

        def run(x: Tensor, bias: Tensor | None) -> Tensor:
            y = multiply(x.view(rows, n_in).T.contiguous(), None).T.contiguous()
            return (y if bias is None else y.add_(bias)).view(*leading, n_out)

        return run
