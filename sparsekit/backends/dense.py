"""`F.linear`, or torch's convolution, on a plain tensor."""

import dataclasses
from collections.abc import Sequence
from dataclasses import dataclass
from typing import ClassVar

import torch
import torch.nn.functional as F

from ..kernels.cpu.images.geometry import Geometry
from ..weights.filters import InPlaceFilters, flattened
from ..weights.matrix import format_of
from .contract import LINEAR, Backend, Layout, Problem, Run, Stored, Work
from .convolution import moving_work, unfolded_work
from .counting import DEVICE_KINDS, beyond, library_work
from .cpu.onednn import DensePacked
from .fusion import fused
from .source import Source

COPYING_ROWS = 64
_PACKED = DensePacked()


@dataclass(frozen=True)
class Plain(Stored):
    """A matrix, or a convolution's weight in the layer's own shape."""

    tensor: torch.Tensor

    @property
    def tensors(self) -> Sequence[torch.Tensor]:
        return [self.tensor]

    def to_dense(self) -> torch.Tensor:
        return self.tensor.clone() if self.tensor.ndim == 2 else flattened(self.tensor)


class DenseLayout(Layout):
    name = "dense"
    is_dense = True

    def nbytes(self, problem: Problem) -> int:
        return problem.dense_bytes

    def pack(self, source: Source, problem: Problem, rows: tuple[int, ...]) -> Stored:
        matrix = source.matrix
        if isinstance(matrix, InPlaceFilters):
            return Plain(matrix.weight)
        if problem.filter:
            return Plain(problem.filter.as_weight(matrix.to_dense()))
        return Plain(matrix.to_dense())

    def assembled(
        self, tensors: Sequence[torch.Tensor], metadata: None, problem: Problem
    ) -> Stored:
        return Plain(*tensors)


class Dense(Backend):
    name = "dense"
    layout = DenseLayout()
    revision = 3
    added_work: ClassVar = {2: ("copies", "tall_copies"), 3: DEVICE_KINDS}

    def refusal(self, problem: Problem) -> str | None:
        return None  # a weight of any format has dense values

    def work(self, problem: Problem, rows: int) -> Work:
        work = library_work(problem, rows, problem.weights, problem.dense_bytes)
        if problem.gpu:
            return work
        # BLAS copies the weight into blocks at each call, at a cost that stops growing with the
        # rows. On Zen 3 that cost doubles once the outputs of so many rows have outgrown L2.
        first_rows = min(rows, COPYING_ROWS)
        copies = problem.weights * first_rows / problem.threads
        outputs = first_rows * problem.structure.shape[0] * 4
        is_tall = beyond(outputs, problem.cpu.caches.l2)
        return work | {"copies": copies, "tall_copies": copies * is_tall}

    def convolution_work(self, problem: Problem, rows: int) -> list[tuple[str, Work]]:
        """torch's convolution is oneDNN's product, with each operand reordered at every call.

        Channels-last images are taken as they are. Without oneDNN, x is unfolded for BLAS.
        """
        assert problem.filter is not None
        if problem.gpu:
            return self.priced_work(problem, rows)
        filter, floats = problem.filter, format_of(problem.dtype)  # even beside an int8 weight
        problem = dataclasses.replace(problem, format=floats)
        if _PACKED.refusal(dataclasses.replace(problem, operation=LINEAR, is_frozen=False)):
            return unfolded_work(self, problem, rows)
        images = [problem.pixels(rows), rows * problem.structure.shape[0]]
        moved = [problem.weights, *([] if filter.is_channels_last else images)]
        product = (_PACKED.name, _PACKED.work(problem, rows))
        return [(self.name, {"call": 1.0}), product, *moving_work(problem, moved)]

    def bind_convolution(self, stored: Plain, problem: Problem, image: Geometry) -> Run:
        weight, count = stored.tensor, stored.tensor.ndim - 2
        convolve = torch.conv1d if count == 1 else torch.conv2d
        stride = (image.stride_down, image.stride_across)[-count:]
        padding = (image.padding_top, image.padding_left)[-count:]
        dilation = (image.dilation_down, image.dilation_across)[-count:]
        return fused(lambda x, bias: convolve(x, weight, bias, stride, padding, dilation))

    def bind_matmul(self, stored: Plain, problem: Problem, trailing: tuple[int, ...]) -> Run:
        weight = stored.tensor
        return lambda b, _: weight @ b

    def bind(self, stored: Plain, problem: Problem, leading: tuple[int, ...]) -> Run:
        weight, linear = stored.tensor, F.linear
        return lambda x, bias: linear(x, weight, bias)
