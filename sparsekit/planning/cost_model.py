"""From counted work to seconds.

    seconds = fixed + ∛(computing³ + reading³ + host³)

Each part is a sum of counts times prices. A core computes while its reads are under way, so the
longer of the two dominates, and they add up only in part. So it is with a GPU and the host that
queues its work.
"""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from ..backends.contract import Problem, Work

FIXED = frozenset({"call", "cold_call", "launch"})
READING = ("bytes_from_l2", "bytes_from_l3", "bytes_from_memory")  # from near to far
HOST = frozenset({"host_call", "host_padding"})

ANALYSIS = "analysis"


@dataclass(frozen=True)
class Model:
    """One backend's prices, in seconds for each unit of work."""

    prices: Mapping[str, float]
    error: float  # the median relative error on the timings that it was fitted to
    revision: int = 1

    def seconds(self, work: Work) -> float:
        fixed = computing = reading = host = 0.0
        price = self.prices.get
        for kind, count in work.items():
            if kind in FIXED:
                fixed += count * price(kind, 0.0)
            elif kind in READING:
                reading += count * price(kind, 0.0)
            elif kind in HOST:
                host += count * price(kind, 0.0)
            else:
                computing += count * price(kind, 0.0)
        return max(fixed + overlapped(computing, reading, host), 1e-9)

    def scaled(self, factor: float) -> "Model":
        prices = {kind: price * factor for kind, price in self.prices.items()}
        return Model(prices, self.error, self.revision)


def overlapped(computing: Any, reading: Any, host: Any) -> Any:
    return (computing**3 + reading**3 + host**3) ** (1 / 3)


def packing(layout: str) -> str:
    """The name under which a profile prices packing into a layout."""
    return f"packing_{layout}"


def setup_work(weights: int, nnz: int = 0) -> Work:
    """The work of analysing or packing a weight."""
    return {"call": 1.0, "weights": weights, "entries": nnz}


def packing_work(problem: Problem, scans_all: bool) -> Work:
    """A sparse weight that goes into a sparse layout costs only its entries."""
    return setup_work(problem.weights if scans_all else 0, problem.structure.nnz)
