"""What a backend must do: refuse with a reason, count its work, prepare a weight, and run."""

import functools
import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar, TypeVar, cast

import torch

from ..host import devices, machine
from ..host.concurrency import cached_property
from ..host.devices import Gpu
from ..host.machine import Caches
from ..kernels.images.geometry import Geometry
from ..kernels.jit.target import Target, host_target
from ..weights.filters import Filter
from ..weights.formats import FLOAT_FORMATS, Format
from ..weights.matrix import format_of
from ..weights.memory import maker
from ..weights.spread import EVEN, Spread
from ..weights.structure import Structure
from . import unfolding
from .source import Source
from .transposing import TRANSPOSING, row_major

Method = TypeVar("Method", bound=Callable[..., Any])

LINEAR, MATMUL = "linear", "matmul"  # the operations: x · Wᵀ, and W · b for a row-major b
SPARSEST_TIMED = 0.003  # the density below which calibration times only the CSR backends
NEEDS_2_4 = "needs a 2:4 weight: at most two non-zeros in each group of four columns"
MAPPED = 32 << 20  # bytes from which malloc takes new pages from the system each time

Work = dict[str, float]
"""How much of each kind of work the busiest thread does. A profile holds a price for each kind."""

Run = Callable[[torch.Tensor, torch.Tensor | None], torch.Tensor]
"""`(x, bias) -> y` for one shape of x, with at least one element.

The caller has checked that x is a plain tensor of that shape, with the weight's dtype and device,
and that the bias is a vector to match. Both are contiguous.
"""


@dataclass(frozen=True, eq=False)
class Cpu:
    """The facts about a CPU that counted work depends on."""

    target: Target
    caches: Caches


@functools.cache
def host_cpu() -> Cpu:
    return Cpu(host_target(), machine.caches())


@dataclass(frozen=True)
class Problem:
    """All that a decision depends on, except the row count."""

    structure: Structure
    format: Format  # of the weight's values
    dtype: torch.dtype  # of x, y and the weight when it is dense
    device: torch.device
    threads: int
    cpu: Cpu
    working_set: int = 0
    gpu: Gpu | None = None
    operation: str = LINEAR  # for MATMUL, "rows" are b's columns
    spread: Spread = EVEN
    is_matrix: bool = False  # it arrived sparse, so it is never made dense unless that is as small
    filter: Filter | None = None  # for a convolution, whose "rows" are the output's positions
    is_frozen: bool = False  # it is a frozen layer's, so its arrays must be plain tensors

    @classmethod
    def here(
        cls,
        structure: Structure,
        dtype: torch.dtype,
        device: torch.device,
        working_set: int = 0,
        format: Format | None = None,
    ) -> "Problem":
        """The problem on this machine, at torch's present thread count.

        Unless `format` is given, the weight is stored in `dtype`.
        """
        return cls(
            structure=structure,
            format=format or format_of(dtype),
            dtype=dtype,
            device=device,
            threads=torch.get_num_threads(),
            cpu=host_cpu(),
            working_set=working_set,
            gpu=devices.gpu(device),
        )

    @property
    def hardware(self) -> str:
        """The device's name in a profile: "cpu", or a GPU's model and runtime."""
        return self.gpu.label_for(self.format.name) if self.gpu else self.device.type

    @property
    def is_in_graph(self) -> bool:
        """Whether it is planned for a CUDA graph, where a call takes none of the host's time."""
        return self.is_frozen and self.gpu is not None

    @property
    def processors(self) -> int:
        """How many multiprocessors its GPU has."""
        return self.gpu.processors if self.gpu else 1

    @property
    def quantize(self) -> str | None:
        """The value of the option that gives its format."""
        return self.format.name if self.format.is_quantized else None

    @cached_property
    def weights(self) -> int:
        """How many elements the weight has, zeros included."""
        return self.structure.shape[0] * self.structure.shape[1]

    @cached_property
    def dense_bytes(self) -> int:
        return self.weights * self.dtype.itemsize

    def pixels(self, rows: int) -> int:
        """About how many elements a convolution's x has, for this many positions."""
        assert self.filter is not None
        return rows * self.structure.shape[1] * math.prod(self.filter.stride) // self.filter.taps

    @cached_property
    def _facts(self) -> dict[tuple[object, object], Any]:
        return {}


def per_problem(method: Method) -> Method:
    """Cache a method's result on the problem, since planning asks for it at every row count."""

    @functools.wraps(method)
    def remembering(self: object, problem: Problem) -> Any:
        facts, key = problem._facts, (self, method)
        if key not in facts:
            facts[key] = method(self, problem)
        return facts[key]

    return cast(Method, remembering)


class Stored(ABC):
    """A weight in one layout. It is never changed."""

    @property
    @abstractmethod
    def nbytes(self) -> int: ...

    @abstractmethod
    def to_dense(self) -> torch.Tensor:
        """A new tensor, equal to the weight that was packed."""

    def flattened(self) -> tuple[Sequence[torch.Tensor], Any]:
        """Its very memory as plain tensors, and the rest that `Layout.assembled` needs, as JSON."""
        raise NotImplementedError(f"{type(self).__name__} is not made of plain tensors")

    def to_tensor(self) -> torch.Tensor:
        """Like `to_dense`, but sparse if this layout can hold a weight too large to be dense."""
        return self.to_dense()

    def to_sparse(self) -> torch.Tensor:
        """Like `to_dense`, but in COO."""
        return self.to_dense().to_sparse()

    def refilled(self, values: torch.Tensor, nnz: int) -> "Stored | None":
        """The same pattern of `nnz` entries, with what a dense CPU matrix has there.

        None if any of those is zero, or if this layout cannot do it.
        """
        return None


class Layout(ABC):
    """A way to store a weight. Backends that share one share its memory."""

    name: str
    is_dense = False

    @abstractmethod
    def nbytes(self, problem: Problem) -> int:
        """The bytes that the problem's weight would take, without the padding of its tiles."""

    @abstractmethod
    def pack(self, source: Source, problem: Problem, rows: tuple[int, ...]) -> Stored: ...

    def assembled(self, tensors: Sequence[torch.Tensor], facts: Any, problem: Problem) -> Stored:
        """The weight that `Stored.flattened` took apart, on the memory of these tensors."""
        raise NotImplementedError(f"the layout {self.name} is not made of plain tensors")


class Backend(ABC):
    """One way to multiply by a weight in one layout."""

    name: str
    layout: Layout
    formats: tuple[Format, ...] = FLOAT_FORMATS
    revision = 1  # raise it when `work` or the speed changes, so that old prices are not used
    # Each revision in which earlier prices still hold, with any kinds of work that it added.
    added_work: ClassVar[Mapping[int, tuple[str, ...]]] = {}
    priced_like: str | None = None  # a backend whose prices fit its counts, if it has none

    def refusal(self, problem: Problem) -> str | None:
        """Why it cannot take this weight, or None if it can. Subclasses add their own reasons."""
        if problem.filter and problem.hardware != "cpu":
            return "has a convolution only for the CPU"
        if problem.format in self.formats:
            return None
        if all(each.is_quantized for each in self.formats) and not problem.format.is_quantized:
            return f"runs only with quantize={self.formats[0].name!r}"
        return f"has no {problem.format.name} form"

    @abstractmethod
    def work(self, problem: Problem, rows: int) -> Work:
        """Count what a product with this many rows does. It may depend on nothing else."""

    @abstractmethod
    def bind(self, stored: Any, problem: Problem, leading: tuple[int, ...]) -> Run:
        """Return the product for one shape of x.

        `stored` is what this backend's layout packed, and `leading` is x's shape, less its width.
        """

    def priced_work(self, problem: Problem, rows: int) -> list[tuple[str, Work]]:
        """The work of the problem's operation, under the name of each model that prices a part."""
        own = [(self.name, self.work(problem, rows))]
        return own if problem.operation == LINEAR else own + transposing_work(problem, rows)

    def bind_matmul(self, stored: Any, problem: Problem, trailing: tuple[int, ...]) -> Run:
        """Return `W @ b`, for a b whose shape, less its height, is `trailing`. It takes no bias."""
        run, n_out = self.bind(stored, problem, trailing), problem.structure.shape[0]
        if math.prod(trailing) == 1:
            return lambda b, _: run(b.view(*trailing, -1), None).view(n_out, *trailing)
        return lambda b, _: row_major(run(row_major(b.T), None).T)

    def convolution_work(self, problem: Problem, rows: int) -> list[tuple[str, Work]]:
        """`priced_work` for a convolution with this many positions."""
        assert problem.filter is not None
        filter, (n_out, n_in) = problem.filter, problem.structure.shape
        moved = [] if filter.is_pointwise else [rows * n_in]
        if not (filter.is_channels_last or rows == 1):
            moved.append(problem.pixels(rows))
        if moved:
            moved.append(rows * n_out)
        return self.priced_work(problem, rows) + moving_work(problem, moved)

    def bind_convolution(self, stored: Any, problem: Problem, image: Geometry) -> Run:
        """Return the convolution for one geometry. x is dense, in the geometry's order."""

        def for_rows(rows: int) -> Run:
            return self.bind(stored, problem, (rows,))

        shape = problem.structure.shape
        if image.is_pointwise and (image.is_channels_last or image.plane == 1):
            result = image_shape(problem, image)
            return unfolding.bind_pointwise(for_rows(image.positions), image, result)
        return unfolding.bind(for_rows, image, shape, problem.dtype, image_maker(problem, image))

    def load(self, problem: Problem) -> None:  # noqa: B027
        """Compile or load all that any row count could need."""


def is_beyond_layers(problem: Problem) -> bool:
    """Whether it is a matrix so sparse that the prices of the layers' kernels say nothing of it."""
    return problem.is_matrix and problem.structure.density < SPARSEST_TIMED


def transposing_work(problem: Problem, rows: int) -> list[tuple[str, Work]]:
    """What it takes to do one operation by the other: a transpose before, and one after."""
    if rows == 1 or problem.gpu:
        return []
    sizes = [side * rows * problem.dtype.itemsize for side in problem.structure.shape]
    kind = "thin_bytes" if rows < 16 else "bytes"
    moved = {kind: sum(sizes), "fresh_bytes": sum(map(fresh_pages, sizes))}
    return [(TRANSPOSING, {"call": 1.0} | {k: n / problem.threads for k, n in moved.items()})]


def moving_work(problem: Problem, counts: list[int]) -> list[tuple[str, Work]]:
    """What it takes to rearrange some tensors, which have these counts of elements."""
    size = sum(counts) * problem.dtype.itemsize / problem.threads
    return [(TRANSPOSING, {"call": len(counts) / 2, "bytes": size})] if counts else []


def image_shape(problem: Problem, image: Geometry) -> tuple[int, ...]:
    """The shape of a convolution's result."""
    assert problem.filter is not None
    sides = (image.out_height, image.out_width)[-len(problem.filter.size) :]
    return image.images, problem.structure.shape[0], *sides


def image_maker(problem: Problem, image: Geometry) -> Callable[[], torch.Tensor]:
    return maker(image_shape(problem, image), problem.dtype, bool(image.is_channels_last))


def fresh_pages(size: int) -> int:
    """How many of a new tensor's bytes the system must first clear."""
    return size if size >= MAPPED else 0


def matrices_only(problem: Problem) -> str | None:
    """The refusal of a dense backend for floats, which would not beat torch's convolution."""
    return "leaves a dense convolution to torch" if problem.filter else None


def cpu_only(problem: Problem) -> str | None:
    """The refusal of a backend that needs the weight to be on the CPU."""
    if problem.hardware == "cpu":
        return None
    return f"runs on the CPU only, and the weight is on {problem.device}"
