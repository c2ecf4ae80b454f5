"""The operation of a convolution. Its rows are the positions of its output."""

import functools
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from torch import Tensor

from ..kernels.cpu.images.geometry import Geometry
from ..weights.filters import Filter
from ..weights.outputs import maker
from . import unfolding
from .contract import LINEAR, Backend, Operation, Problem, Run, Work
from .transposing import TRANSPOSING


@dataclass(frozen=True)
class Convolution(Operation):
    """A backend with a kernel for it has `convolution_work` and `bind_convolution`.

    For any other, x is unfolded into rows. Its `shape` is a `Geometry`, and its `Run` may also
    be given a `Fusion`.
    """

    filter: Filter = field()

    @property
    def stock_name(self) -> str:  # type: ignore[override]
        return f"F.conv{len(self.filter.size)}d"

    def rows(self, shape: Geometry) -> int:
        return shape.positions

    def work(self, backend: Backend, problem: Problem, rows: int) -> list[tuple[str, Work]]:
        if hasattr(backend, "convolution_work"):
            return backend.convolution_work(problem, rows)
        return unfolded_work(backend, problem, rows)

    def bind(self, backend: Backend, stored: Any, problem: Problem, shape: Geometry) -> Run:
        if hasattr(backend, "bind_convolution"):
            return backend.bind_convolution(stored, problem, shape)
        return bind_unfolded(backend, stored, problem, shape)

    def load(self, backend: Backend, problem: Problem) -> None:
        backend.load(problem)
        if backend.name != "dense":  # which must work where nothing can be compiled
            unfolding.load(problem.dtype)

    def example(self, problem: Problem, rows: int) -> tuple[Geometry, tuple[int, ...]]:
        """One image, which is square if it has two sides."""
        filter, count = self.filter, len(self.filter.size)
        side, ones = round(rows ** (1 / count)), (1,) * (2 - count)
        outputs, size, stride = (
            ones + each for each in ((side,) * count, filter.size, filter.stride)
        )
        padding = [(taps - 1) // 2 for taps in size]
        sides = [
            (out - 1) * step + taps - 2 * pad
            for out, step, taps, pad in zip(outputs, stride, size, padding, strict=True)
        ]
        channels = problem.structure.shape[1] // filter.taps
        numbers = [1, channels, *sides, *outputs, *size, *stride, 1, 1, *padding]
        image = Geometry._make([*numbers, int(filter.is_channels_last)])
        return image, (1, channels, *sides[-count:])


def operation_for(filter: Filter | None) -> Operation:
    """The operation of a layer whose weight has this filter, or none."""
    return Convolution(filter) if filter else LINEAR


def unfolded_work(backend: Backend, problem: Problem, rows: int) -> list[tuple[str, Work]]:
    assert problem.filter is not None
    filter, (n_out, n_in) = problem.filter, problem.structure.shape
    moved = [] if filter.is_pointwise else [rows * n_in]
    if not (filter.is_channels_last or rows == 1):
        moved.append(problem.pixels(rows))
    if moved:
        moved.append(rows * n_out)
    return backend.priced_work(problem, rows) + moving_work(problem, moved)


def bind_unfolded(backend: Backend, stored: Any, problem: Problem, image: Geometry) -> Run:
    for_rows = functools.partial(backend.bind_into, stored, problem)
    empty = image_maker(problem, image)
    return unfolding.bind(for_rows, image, problem.structure.shape, problem.dtype, empty)


def moving_work(problem: Problem, counts: list[int]) -> list[tuple[str, Work]]:
    """What it takes to rearrange some tensors, which have these counts of elements."""
    size = sum(counts) * problem.dtype.itemsize / problem.threads
    return [(TRANSPOSING, {"call": len(counts) / 2, "bytes": size})] if counts else []


def image_maker(problem: Problem, image: Geometry) -> Callable[[], Tensor]:
    assert problem.filter is not None
    sides = (image.out_height, image.out_width)[-len(problem.filter.size) :]
    shape = image.images, problem.structure.shape[0], *sides
    return maker(shape, problem.dtype, bool(image.is_channels_last))
