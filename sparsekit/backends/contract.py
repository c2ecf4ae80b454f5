"""What a backend must do: refuse with a reason, count its work, prepare a weight, and run."""

import functools
from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, TypeVar, cast

import torch

from ..host import devices
from ..host.devices import Gpu
from ..weights.structure import Structure
from .source import Source

Method = TypeVar("Method", bound=Callable[..., Any])

Work = dict[str, float]
"""How much of each kind of work the busiest thread does. A profile holds a price for each kind."""

Run = Callable[[torch.Tensor, torch.Tensor | None], torch.Tensor]
"""`(x, bias) -> y` for one shape of x, with at least one element.

The caller has checked that x is a plain tensor of that shape, with the weight's dtype and device,
and that the bias is a vector to match. Both are contiguous.
"""


@dataclass(frozen=True)
class Problem:
    """All that a decision depends on, but the row count."""

    structure: Structure
    dtype: torch.dtype
    device: torch.device
    threads: int
    working_set: int = 0
    gpu: Gpu | None = None

    @classmethod
    def here(
        cls, structure: Structure, dtype: torch.dtype, device: torch.device, working_set: int = 0
    ) -> "Problem":
        """At torch's present thread count."""
        threads = torch.get_num_threads()
        return cls(structure, dtype, device, threads, working_set, devices.gpu(device))

    @property
    def hardware(self) -> str:
        """What a profile files its prices under."""
        return self.gpu.label if self.gpu else self.device.type

    @functools.cached_property
    def weights(self) -> int:
        return self.structure.shape[0] * self.structure.shape[1]

    @functools.cached_property
    def dense_bytes(self) -> int:
        return self.weights * self.dtype.itemsize

    @functools.cached_property
    def _facts(self) -> dict[tuple[object, object], Any]:
        return {}


def per_problem(method: Method) -> Method:
    """Work a fact out once for each problem: planning asks for it at every row count."""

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

    def to_tensor(self) -> torch.Tensor:
        """The same, but sparse if this layout can hold a weight that is too large to be dense."""
        return self.to_dense()


class Layout(ABC):
    """A way to store a weight. Backends that share one share its memory."""

    name: str
    is_dense = False

    @abstractmethod
    def nbytes(self, problem: Problem) -> int:
        """Its size, tile padding aside."""

    @abstractmethod
    def pack(self, source: Source, problem: Problem, rows: tuple[int, ...]) -> Stored: ...


class Backend(ABC):
    name: str
    layout: Layout
    revision = 1  # raise it when `work` or the speed changes, so that old prices are not used

    @abstractmethod
    def refusal(self, problem: Problem) -> str | None:
        """Why it cannot take this weight, if it cannot."""

    @abstractmethod
    def work(self, problem: Problem, rows: int) -> Work: ...

    @abstractmethod
    def bind(self, stored: Any, problem: Problem, leading: tuple[int, ...]) -> Run:
        """`stored` is what this backend's layout packed; `leading` is x's shape, less its width."""

    def load(self, problem: Problem) -> None:  # noqa: B027
        """Compile or load all that any row count could need."""


def cpu_only(problem: Problem) -> str | None:
    if problem.hardware == "cpu":
        return None
    return f"runs on the CPU only, and the weight is on {problem.device}"
