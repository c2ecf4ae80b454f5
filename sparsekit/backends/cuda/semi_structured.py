"""What CUTLASS and cuSPARSELt share: torch's 2:4 tensors, and the care that they need.

torch checks neither that a weight is 2:4 nor that an input has the right width, pads no weight,
and takes any input that is not contiguous for a plain transpose.
"""

import math
from abc import abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from typing import ClassVar

import torch
from torch import Tensor

from ...errors import UnsupportedError
from ...host import devices, torch_private
from ...host.devices import Gpu
from ...kernels.cpu.frame.blocks import round_up
from ...weights.formats import FORMATS
from ..contract import NEEDS_2_4, Backend, Layout, Problem, Run, Stored, Work
from ..counting import DEVICE_KINDS, gpu_work
from ..source import Source
from . import trial

ROW_MULTIPLE = 8  # of x
ALIGNMENT = 16  # bytes


Parts = tuple[Tensor, ...]  # the library's own arrays, for the padded weight


@dataclass(frozen=True)
class SemiStructuredWeight(Stored):
    parts: Parts
    shape: tuple[int, int]  # before padding
    layout: "SemiStructuredLayout"
    kept_rows: tuple[Tensor, ...] = ()  # any indices and values that unpacking would spoil

    @property
    def tensors(self) -> Sequence[Tensor]:
        return *self.parts, *self.kept_rows

    @property
    def metadata(self) -> int:
        return len(self.parts)

    def to_dense(self) -> Tensor:
        with devices.current(self.parts[0].device), torch_private.without_autocast():
            padded = self.layout.expand(self.parts, self.layout.padded_shape(self.shape))
        dense = padded[: self.shape[0], : self.shape[1]].contiguous()
        if self.kept_rows:
            dense.index_copy_(0, *self.kept_rows)
        return dense


class SemiStructuredLayout(Layout):
    multiples: tuple[int, int]  # to which (out, in) are padded

    @abstractmethod
    def compress(self, padded: Tensor) -> Parts: ...

    @abstractmethod
    def expand(self, parts: Parts, shape: tuple[int, int]) -> Tensor: ...

    @abstractmethod
    def product(self, parts: Parts) -> Run:
        """The product with a padded x and bias, by the library's own operator.

        torch's tensor subclass would spend ten times as long on the host as that does.
        """

    def padded_shape(self, shape: tuple[int, int]) -> tuple[int, int]:
        (n_out, n_in), (down, across) = shape, self.multiples
        return round_up(n_out, down), round_up(n_in, across)

    def nbytes(self, problem: Problem) -> int:
        return problem.dense_bytes // 2 + problem.weights // 8

    def pack(self, source: Source, problem: Problem, rows: tuple[int, ...]) -> SemiStructuredWeight:
        matrix = source.matrix
        dense = matrix.readable()
        with devices.current(problem.device), torch_private.without_autocast():
            parts = self.compress(padded(dense, self.padded_shape(matrix.shape)))
            unpacked = SemiStructuredWeight(parts, matrix.shape, self).to_dense()
        return SemiStructuredWeight(parts, matrix.shape, self, self._check(unpacked, dense))

    def assembled(self, tensors: Sequence[Tensor], metadata: int, problem: Problem) -> Stored:
        parts, kept_rows = tuple(tensors[:metadata]), tuple(tensors[metadata:])
        return SemiStructuredWeight(parts, problem.structure.shape, self, kept_rows)

    def _check(self, unpacked: Tensor, dense: Tensor) -> tuple[Tensor, ...]:
        """Return the rows that unpacking spoils, with their right values.

        Unpacking by a product may spread an Inf or a NaN along its row, and flush subnormals.
        Any other change is a value that the library has lost, and is an error.
        """
        differs = (unpacked != dense).any(1).nonzero()[:, 0]
        if len(differs) == 0:
            return ()
        rows, found = dense[differs], unpacked[differs]
        is_tiny = rows.abs() < torch.finfo(rows.dtype).smallest_normal
        is_intact = ((found == rows) | (is_tiny & (found == 0))).all(1)
        if not (is_intact | ~rows.isfinite().all(1)).all():
            why = "the library changed this weight in packing it"
            message = f"{self.name}: {why}. Use backend='dense', and report this."
            raise UnsupportedError(message, {self.name: why})
        return differs, rows


def padded(tensor: Tensor, shape: tuple[int, ...]) -> Tensor:
    """The tensor, contiguous, aligned and filled out with zeros. It is copied only if need be."""
    if tensor.shape == shape and tensor.is_contiguous() and tensor.data_ptr() % ALIGNMENT == 0:
        return tensor
    result = tensor.new_zeros(shape)
    result[tuple(map(slice, tensor.shape))] = tensor
    return result


class SemiStructured(Backend):
    layout: SemiStructuredLayout
    formats = FORMATS["float16"], FORMATS["bfloat16"]
    revision = 2
    added_work: ClassVar = {2: DEVICE_KINDS}
    format_note = ""  # added to the refusal of any other format

    @abstractmethod
    def unsupported(self, gpu: Gpu) -> str | None:
        """Why it cannot run on this GPU and build of torch, whatever the weight."""

    def refusal(self, problem: Problem) -> str | None:
        if problem.gpu is None:
            return devices.refusal(problem.device)
        if reason := self.unsupported(problem.gpu):
            return reason
        if super().refusal(problem):
            return f"needs float16 or bfloat16, not {problem.format.name}{self.format_note}"
        if not problem.structure.is_2_4 or problem.weights == 0:
            return NEEDS_2_4
        return self.trial_failure(problem)

    def trial_failure(self, problem: Problem) -> str | None:
        return trial.failure(self, problem)

    def work(self, problem: Problem, rows: int) -> Work:
        shape = self.layout.padded_shape(problem.structure.shape)
        count = round_up(rows, ROW_MULTIPLE)
        work = gpu_work(problem, count, math.prod(shape) // 2, self.layout.nbytes(problem))
        return work | {"host_padding": float(count != rows or shape != problem.structure.shape)}

    def bind(self, stored: SemiStructuredWeight, problem: Problem, leading: tuple[int, ...]) -> Run:
        rows, (n_out, n_in), device = math.prod(leading), stored.shape, problem.device
        count, (height, width) = (
            round_up(rows, ROW_MULTIPLE),
            self.layout.padded_shape(stored.shape),
        )
        multiply = self.layout.product(stored.parts)
        is_padded = (count, height) != (rows, n_out)

        def run(x: Tensor, bias: Tensor | None) -> Tensor:
            with devices.current(device):
                if bias is not None:
                    bias = padded(bias.detach(), (height,))
                y = multiply(padded(x.detach().view(rows, n_in), (count, width)), bias)
                if is_padded:
                    y = y[:rows, :n_out]
                return y.contiguous().view(*leading, n_out)

        return run
