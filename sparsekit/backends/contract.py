"""What a backend must do: refuse a problem with a reason, or count its work, pack it and run it."""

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
from ..kernels.cpu.jit.target import Target, host_target
from ..weights.filters import Filter
from ..weights.formats import FLOAT_FORMATS, Format
from ..weights.matrix import format_of
from ..weights.memory import rows_of
from ..weights.spread import EVEN, Spread
from ..weights.structure import Structure
from .fusion import Fusion, fused
from .source import Source

Method = TypeVar("Method", bound=Callable[..., Any])

SPARSEST_TIMED = 0.003  # the density below which calibration times only the CSR backends
NEEDS_2_4 = "needs a 2:4 weight: at most two non-zeros in each group of four columns"

Work = dict[str, float]
"""How much of each kind of work the busiest thread does. A profile holds a price for each kind."""

# The name in a profile of our own `W @ b` in CSR.
OWN_MATMUL = "numba_csr_matmul"
# Searching a matrix's operand for Inf and NaN takes about half of that kernel's call.
SEARCH: tuple[str, Work] = OWN_MATMUL, {"call": 0.5}

Run = Callable[[torch.Tensor, torch.Tensor | None], torch.Tensor]
"""`(x, bias) -> y` for one shape of x, with at least one element.

The caller has checked that x is a plain tensor of that shape, with the weight's dtype and device,
and that the bias is a vector to match. Both are contiguous.
"""

Into = Callable[[torch.Tensor, torch.Tensor, torch.Tensor | None, Fusion | None], object]
"""`(x, y, bias, fusion)`: like a `Run`, but it fills y. Only their memory must be in rows."""


@dataclass(frozen=True, eq=False)
class Cpu:
    """The facts about a CPU that counted work depends on."""

    target: Target
    caches: Caches


@functools.cache
def host_cpu() -> Cpu:
    return Cpu(host_target(), machine.caches())


class Operation:
    """What is done with a weight. This class is x · Wᵀ, which every backend can do.

    A subclass builds its own product on that one, unless a backend has a kernel for it. A `shape`
    is all that a kernel must know of x: here, its sizes less its width.
    """

    stock_name = "F.linear"
    filter: Filter | None = None  # a convolution's

    def rows(self, shape: Any) -> int:
        return math.prod(shape)

    def work(self, backend: "Backend", problem: "Problem", rows: int) -> list[tuple[str, Work]]:
        """A call's work, under the name of each model that prices a part of it."""
        return backend.priced_work(problem, rows)

    def bind(self, backend: "Backend", stored: Any, problem: "Problem", shape: Any) -> Run:
        return backend.bind(stored, problem, shape)

    def load(self, backend: "Backend", problem: "Problem") -> None:
        """Compile or load all that `bind` could need."""
        backend.load(problem)

    def example(self, problem: "Problem", rows: int) -> tuple[Any, tuple[int, ...]]:
        """The `shape` and the sizes of an x with about this many rows, to time a backend on."""
        return (rows,), (rows, problem.structure.shape[1])


LINEAR = Operation()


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
    operation: Operation = LINEAR
    spread: Spread = EVEN
    is_matrix: bool = False  # it arrived sparse, so it is never made dense unless that is as small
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

    def work(self, backend: "Backend", rows: int) -> list[tuple[str, Work]]:
        work = self.operation.work(backend, self, rows)
        is_searched = self.is_matrix and not (backend.layout.skips_zeros or self.gpu)
        return [*work, SEARCH] if is_searched else work

    def bind(self, backend: "Backend", stored: "Stored", shape: Any) -> Run:
        """The operation on a packed weight, for one shape of x."""
        return self.operation.bind(backend, stored, self, shape)

    @property
    def filter(self) -> Filter | None:
        return self.operation.filter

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
    def tensors(self) -> Sequence[torch.Tensor]:
        """Its very memory, so that a functional operator can take it."""

    @property
    def metadata(self) -> Any:
        """The rest of what `Layout.assembled` needs, as JSON."""
        return None

    @property
    def nbytes(self) -> int:
        return sum(each.nbytes for each in self.tensors)

    @abstractmethod
    def to_dense(self) -> torch.Tensor:
        """A new tensor, equal to the weight that was packed."""

    def to_codes(self) -> torch.Tensor | None:
        """A quantised weight's dense codes. With None, they are worked out from its values."""
        return None

    def lookup(self) -> Callable[[torch.Tensor], torch.Tensor] | None:
        """A function from indices to those rows of the weight, if it need not unpack the rest."""
        return None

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
    skips_zeros = False  # its kernels multiply no zero, so it suits a matrix however sparse

    @abstractmethod
    def nbytes(self, problem: Problem) -> int:
        """The bytes that the problem's weight would take, without the padding of its tiles."""

    @abstractmethod
    def pack(self, source: Source, problem: Problem, rows: tuple[int, ...]) -> Stored: ...

    @abstractmethod
    def assembled(self, tensors: Sequence[torch.Tensor], metadata: Any, problem: Problem) -> Stored:
        """The weight that had these `tensors` and `metadata`, on their memory."""


class Backend(ABC):
    """One way to multiply by a weight in one layout.

    One that has its own kernel for another `Operation` adds the methods that its class names.
    """

    name: str
    layout: Layout
    formats: tuple[Format, ...] = FLOAT_FORMATS
    revision = 1  # raise it when `work` or the speed changes, so that old prices are not used
    # Each revision in which earlier prices still hold, with any kinds of work that it added.
    added_work: ClassVar[Mapping[int, tuple[str, ...]]] = {}
    priced_like: str | None = None  # a backend whose prices fit its counts, if it has none
    priced_as: str | None = None  # the model that prices it, if it is never timed for its own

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
        """Return x · Wᵀ for one shape of x.

        `stored` is what this backend's layout packed, and `leading` is x's shape, less its width.
        """

    def bind_into(self, stored: Any, problem: Problem, rows: int) -> Into:
        run, (n_out, n_in) = fused(self.bind(stored, problem, (rows,))), problem.structure.shape

        def into(x: torch.Tensor, y: torch.Tensor, bias: Any, fusion: Fusion | None) -> None:
            if fusion is not None and fusion.residual is not None:
                fusion = fusion._replace(residual=rows_of(fusion.residual, 0, rows, n_out))
            rows_of(y, 0, rows, n_out).copy_(run(rows_of(x, 0, rows, n_in), bias, fusion))

        return into

    def priced_work(self, problem: Problem, rows: int) -> list[tuple[str, Work]]:
        """`work`, under the name of each model that prices a part of it."""
        return [(self.name, self.work(problem, rows))]

    def load(self, problem: Problem) -> None:  # noqa: B027
        """Compile or load all that any row count could need."""


def is_beyond_layers(problem: Problem) -> bool:
    """Whether it is a matrix so sparse that the prices of the layers' kernels say nothing of it."""
    return problem.is_matrix and problem.structure.density < SPARSEST_TIMED


def matrices_only(problem: Problem) -> str | None:
    """The refusal of a dense backend for floats, which would not beat torch's convolution."""
    return "leaves a dense convolution to torch" if problem.filter else None


def unless_a_matrix(problem: Problem) -> str | None:
    """The refusal of a backend that is not for layers' weights."""
    return None if problem.is_matrix else "takes only a weight that arrived as a sparse matrix"


def cpu_only(problem: Problem) -> str | None:
    """The refusal of a backend that needs the weight to be on the CPU."""
    if problem.hardware == "cpu":
        return None
    return f"runs on the CPU only, and the weight is on {problem.device}"
