"""From counted work to seconds.

    device = fixed + ∛(computing³ + reading³)
    seconds = ∛(device³ + host³)

Each part is a sum of counts times prices. A core computes while its reads are under way, so the
longer of the two dominates, and they add up only in part. So it is with a GPU and the host that
queues its work. In a CUDA graph, and on a CPU, there is no host's part.
"""

from collections.abc import Collection, Mapping
from dataclasses import dataclass
from typing import Any

from ..backends.contract import Problem, Work

FIXED = frozenset(
    {"call", "cold_call", "launch", "biases", "transposing_calls"}
    | {"device_call", "device_padding", "device_sums"}
    | {f"device_{kind}_{rows}" for kind in ("threads", "trips") for rows in ("one_row", "two_rows")}
)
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
        """The predicted time. A kind of work that has no price is charged the dearest like one."""
        fixed = computing = reading = host = 0.0
        prices = self.prices
        for kind, count in work.items():
            if count == 0:
                continue
            cost = count * (prices[kind] if kind in prices else self._dearest_like(kind))
            if kind in FIXED:
                fixed += cost
            elif kind in READING:
                reading += cost
            elif kind in HOST:
                host += cost
            else:
                computing += cost
        device = fixed + overlapped(computing, reading)
        return max(overlapped(device, host) if host else device, 1e-9)

    def _dearest_like(self, kind: str) -> float:
        alike = [price for other, price in self.prices.items() if _part(other) == _part(kind)]
        return max(alike, default=0.0) or max(self.prices.values())

    def completed_by(self, other: "Model") -> "Model":
        """This model, with the other's price for each kind of work that it has none for."""
        return Model({**other.prices, **self.prices}, self.error, self.revision)

    def scaled(self, factor: float) -> "Model":
        prices = {kind: price * factor for kind, price in self.prices.items()}
        return Model(prices, self.error, self.revision)


def _part(kind: str) -> Collection[str] | None:
    """The set that a kind of work is in; None for computing."""
    return next((part for part in (FIXED, READING, HOST) if kind in part), None)


def overlapped(one: Any, other: Any) -> Any:
    """The time of two parts that go on at once. It takes numbers or arrays."""
    return (one**3 + other**3) ** (1 / 3)


def on_the_device(work: Work) -> Work:
    """The work without the host's part."""
    return {kind: count for kind, count in work.items() if kind not in HOST}


def packing(layout: str) -> str:
    """The name under which a profile prices packing into a layout."""
    return f"packing_{layout}"


def setup_work(weights: int, nnz: int = 0) -> Work:
    """The work of analysing or packing a weight."""
    return {"call": 1.0, "weights": weights, "entries": nnz}


def packing_work(problem: Problem, scans_all: bool) -> Work:
    """The work of packing. Only a weight that is dense before or after `scans_all` its elements."""
    return setup_work(problem.weights if scans_all else 0, problem.structure.nnz)
