"""What the Triton backends share: the stored weight, its trial, and unpacking it for cuBLAS."""

import functools
import math
from abc import abstractmethod
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from ...host import devices
from ...kernels.cpu.frame.blocks import round_up
from ...weights.formats import FORMATS, INT8, Format
from ...weights.formats.quantized import QuantizedMatrix
from ..contract import Backend, Layout, Problem, Run, Stored, Work
from ..dense import Dense
from ..source import Source
from . import launching, trial
from .launching import Variant

PITCH = 16  # elements: rows that a kernel reads or writes by vectors are a multiple of this
CHUNK = 1 << 23  # weights that are packed at a time, which takes about 200 MB besides the result
WIDEST = 1 << 24  # columns: offsets within a block are 32-bit
TALLEST = 1 << 30
TRIAL_SHAPE = (41, 3076)  # it needs padding both ways, and gives every loop several trips

_DENSE = Dense()


@dataclass(frozen=True)
class TritonWeight(Stored):
    layout: "TritonLayout"
    settings: Any  # the layout's own tuple of launch settings
    arrays: tuple[Tensor, ...]  # the last is the scales
    shape: tuple[int, int]
    dtype: torch.dtype

    @property
    def device(self) -> torch.device:
        return self.arrays[0].device

    @property
    def tensors(self) -> Sequence[Tensor]:
        return self.arrays

    @property
    def metadata(self) -> Any:
        return self.settings

    def to_dense(self) -> Tensor:
        return self.layout.unpacker(self)().contiguous()

    def launcher(self, variant: Variant, programs: int, *numbers: int) -> launching.Launch:
        """A kernel whose last arguments are `numbers`, the arrays and the shape."""
        return launching.bind(variant, self.device, programs, *numbers, *self.arrays, *self.shape)

    def run(self, variant: Variant, programs: int, leading: tuple[int, ...], *numbers: int) -> Run:
        """A product's kernel, for one shape of x. `numbers` follow the row count."""
        launch = self.launcher(variant, programs, math.prod(leading), *numbers)
        shape = *leading, self.shape[0]

        def run(x: Tensor, bias: Tensor | None, _keeps_alive: object = self) -> Tensor:
            y = x.new_empty(shape)
            if bias is None:
                launch(x.data_ptr(), 0, y.data_ptr(), 0)
            else:
                launch(x.data_ptr(), bias.data_ptr(), y.data_ptr(), 1)
            return y

        return run


class TritonLayout(Layout):
    settings_type: Any
    formats: tuple[Format, ...] = FORMATS["float16"], FORMATS["bfloat16"], INT8
    trial_rows: tuple[int, ...]  # between them, they reach every variant of the product
    needs_zeros = False  # its unpacking kernel writes only the non-zeros

    @abstractmethod
    def settings(self, problem: Problem) -> Any:
        """The launch settings for this weight and GPU. The arrays' order depends on them."""

    @abstractmethod
    def arrays(self, bits: Tensor, settings: Any) -> list[Tensor]:
        """All the arrays but the scales, from int8 codes or from 16-bit values as int16."""

    @abstractmethod
    def product_variant(self, settings: Any, dtype: torch.dtype, rows: int) -> Variant: ...

    @abstractmethod
    def unpack_variant(self, settings: Any, dtype: torch.dtype) -> Variant: ...

    @abstractmethod
    def product(self, stored: TritonWeight, leading: tuple[int, ...]) -> Run: ...

    @abstractmethod
    def unpack_programs(self, stored: TritonWeight) -> int: ...

    @abstractmethod
    def trial_mask(self, shape: tuple[int, int]) -> Tensor:
        """Where the non-zeros are in a weight that has every case which the kernels tell apart."""

    def multiplies(self, dtype: torch.dtype) -> bool:
        """Whether its product takes an x of this dtype."""
        return True

    def refusal(self, problem: Problem) -> str | None:
        """Why it cannot hold a weight that is on a suitable GPU, in one of its formats."""
        return None

    def variants(self, settings: Any, dtype: torch.dtype) -> list[Variant]:
        rows = self.trial_rows if self.multiplies(dtype) else ()
        products = [self.product_variant(settings, dtype, count) for count in rows]
        return list(dict.fromkeys([self.unpack_variant(settings, dtype), *products]))

    def pack(self, source: Source, problem: Problem, rows: tuple[int, ...]) -> TritonWeight:
        matrix, settings, scales = source.matrix, self.settings(problem), None
        self.check(settings, problem)
        if isinstance(matrix, QuantizedMatrix):
            scales, matrix = matrix.scales, matrix.codes
        values = matrix.readable()
        return self.holding(values.to(problem.device), scales, settings, problem.dtype)

    def holding(
        self, values: Tensor, scales: Tensor | None, settings: Any, dtype: torch.dtype
    ) -> TritonWeight:
        """Pack 16-bit values, or codes with their scales."""
        n_out, n_in = values.shape
        arrays = self.arrays(values.view(torch.int16) if scales is None else values, settings)
        if scales is None:
            scales = values.new_empty(0, dtype=torch.float32)
        else:
            scales = F.pad(scales.to(values.device), (0, -n_out % 32))
        devices.wait(values.device)  # the first product may be on another stream
        return TritonWeight(self, settings, (*arrays, scales), (n_out, n_in), dtype)

    def assembled(self, tensors: Sequence[Tensor], metadata: Any, problem: Problem) -> TritonWeight:
        self.check(settings := self.settings_type(*metadata), problem)
        return TritonWeight(self, settings, tuple(tensors), problem.structure.shape, problem.dtype)

    def unpacker(self, stored: TritonWeight) -> Callable[[], Tensor]:
        """A function that returns the dense weight, whose rows may be padded.

        Its memory is torch's caching allocator's, so one buffer serves every layer on a stream.
        """
        (n_out, n_in), variant = stored.shape, self.unpack_variant(stored.settings, stored.dtype)
        pitch, make = round_up(n_in, PITCH), torch.zeros if self.needs_zeros else torch.empty
        launch = stored.launcher(variant, self.unpack_programs(stored), pitch)

        def unpack() -> Tensor:
            dense = make((n_out, pitch), dtype=stored.dtype, device=stored.device)
            launch(dense.data_ptr())
            return dense if pitch == n_in else dense[:, :n_in]

        return unpack

    def check(self, settings: Any, problem: Problem) -> None:
        """Compile and try each variant with these settings, once. A failure raises an error."""
        variants = tuple(self.variants(settings, problem.dtype))
        attempt = functools.partial(self._fault, settings, problem)
        trial.require(f"triton_{self.name}", variants, problem.device, attempt)

    def _fault(self, settings: Any, problem: Problem) -> str | None:
        dtype, device = problem.dtype, problem.device
        launching.load(self.variants(settings, dtype), device)
        largest = 127 if problem.format.is_quantized else 3
        mask, rows = self.trial_mask(TRIAL_SHAPE), self.trial_rows
        weight, x, bias = trial.operands(mask, max(rows), largest)
        values, scales = weight.to(device, dtype), None
        if problem.format.is_quantized:
            scales = 0.5 ** (torch.arange(len(weight), dtype=torch.float32, device="cpu") % 3 + 2)
            values, weight = weight.to(device, torch.int8), weight * scales[:, None]
        stored = self.holding(values, scales, settings, dtype)
        runs = {n: self.product(stored, (n,)) for n in rows if self.multiplies(dtype)}
        return trial.difference(stored, runs, (weight, x, bias), problem)


def is_nonzero(bits: Tensor) -> Tensor:
    """Where int8 codes, or 16-bit values as int16, are neither zero nor -0.0."""
    return bits != 0 if bits.itemsize == 1 else bits & 0x7FFF != 0


def bands(shape: Sequence[int], height: int) -> Iterator[slice]:
    """The rows to pack at a time, in whole blocks of this height."""
    size = max(CHUNK // (height * shape[1]), 1) * height
    return (slice(top, top + size) for top in range(0, shape[0], size))


class TritonBackend(Backend):
    """The product on a layout's own kernel."""

    layout: TritonLayout

    def __init__(self, layout: TritonLayout) -> None:
        self.layout, self.formats, self.name = layout, layout.formats, f"triton_{layout.name}"

    def refusal(self, problem: Problem) -> str | None:
        if reason := self.refusal_to_hold(problem):
            return reason
        if not self.layout.multiplies(problem.dtype):
            return "tensor cores would round a float32 x; make the layer bfloat16 or float16"
        return None

    def refusal_to_hold(self, problem: Problem) -> str | None:
        if problem.gpu is None:
            return devices.refusal(problem.device)
        if reason := launching.unsupported(problem.gpu) or super().refusal(problem):
            return reason
        n_out, n_in = problem.structure.shape
        if not (0 < n_out <= TALLEST and 0 < n_in <= WIDEST):
            return f"needs 1 to {TALLEST:,} rows, and 1 to {WIDEST:,} columns"
        if problem.is_matrix:
            return "is for layers' weights, and this one arrived as a sparse matrix"
        return self.layout.refusal(problem)

    def bind(self, stored: TritonWeight, problem: Problem, leading: tuple[int, ...]) -> Run:
        return self.layout.product(stored, leading)


class Unpacking(TritonBackend):
    """For many rows: unpack the weight at each call, and let cuBLAS multiply."""

    def __init__(self, layout: TritonLayout) -> None:
        super().__init__(layout)
        self.name += "_unpack"

    def refusal(self, problem: Problem) -> str | None:
        return self.refusal_to_hold(problem)

    def work(self, problem: Problem, rows: int) -> Work:
        """The unpacking alone."""
        return {
            "host_call": 1.0,
            "device_call": 1.0,
            "bytes_from_memory": self.layout.nbytes(problem) + problem.dense_bytes,
            "entries": problem.structure.nnz if self.layout.needs_zeros else problem.weights,
        }

    def priced_work(self, problem: Problem, rows: int) -> list[tuple[str, Work]]:
        return [(self.name, self.work(problem, rows)), *_DENSE.priced_work(problem, rows)]

    def bind(self, stored: TritonWeight, problem: Problem, leading: tuple[int, ...]) -> Run:
        unpack, linear = self.layout.unpacker(stored), F.linear
        return lambda x, bias: linear(x, unpack(), bias)
