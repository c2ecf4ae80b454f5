"""A problem's times, for each backend, operation and row count."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import NamedTuple

from ..backends.contract import LINEAR, Backend, Operation, Problem, Work
from ..backends.matmul import MATMUL
from ..host.concurrency import cached_property
from .cost_model import READING, on_the_device
from .prices import UNKNOWN, Pricing

TIMED = "measured", "similar"  # the bases of timings: on this very weight, and on one like it


class Estimate(NamedTuple):
    seconds: float
    error: float  # relative
    basis: str  # one of TIMED, "calibrated", "estimated", "probed", "default" or UNKNOWN


UNPRICED = Estimate(seconds=1.0, error=1.0, basis=UNKNOWN)  # alike for all, so that size decides


@dataclass(frozen=True)
class Estimator:
    """A problem's times: measured where they were, and otherwise predicted."""

    problem: Problem
    pricing: Pricing
    # Timings, by the backend's name, the operation and the rows.
    known: Mapping[tuple[str, Operation, int], Estimate] = field(default_factory=dict)

    def __call__(self, backend: Backend, rows: int) -> Estimate:
        if known := self.known.get((backend.name, self.problem.operation, rows)):
            return known
        return self.priced(self._parts(backend, rows))

    def without_reading(self, backend: Backend, rows: int) -> float:
        """The seconds if reading the weights took none. A timing cannot be split, and is whole."""
        if known := self.known.get((backend.name, self.problem.operation, rows)):
            return known.seconds
        parts = [
            (name, {kind: count for kind, count in work.items() if kind not in READING})
            for name, work in self._parts(backend, rows)
        ]
        return self.priced(parts).seconds

    def _parts(self, backend: Backend, rows: int) -> Sequence[tuple[str, Work]]:
        parts = self.problem.work(backend, max(rows, 1))
        if self.problem.is_in_graph:
            return [(name, on_the_device(work)) for name, work in parts]
        return parts

    def priced(self, parts: Sequence[tuple[str, Work]]) -> Estimate:
        """The time of some work, by the models that it names. The first is the main one."""
        models, main = self.pricing.models, parts[0][0]
        if main not in models:
            return UNPRICED
        seconds = sum(models[name].seconds(work) for name, work in parts if name in models)
        return Estimate(seconds, models[main].error, self.pricing.bases[main])

    def knows(self, backend: Backend, rows: int) -> bool:
        """Whether the backend has been timed at this row count, or has prices."""
        if known := self.known.get((backend.name, self.problem.operation, rows)):
            return known.basis != UNKNOWN
        return (backend.priced_as or backend.name) in self.pricing.models

    def doing(self, operation: Operation | None) -> "Estimator":
        """The estimator of the same weight in an operation; by default, in its own."""
        if operation is None or operation == self.problem.operation:
            return self
        if operation not in self._others:
            self._others[operation] = replace(
                self, problem=replace(self.problem, operation=operation)
            )
        return self._others[operation]

    def frozen(self, is_frozen: bool = True) -> "Estimator":
        """The estimator of the same weight in a frozen layer, or in one that is not."""
        if is_frozen == self.problem.is_frozen:
            return self
        return Estimator(replace(self.problem, is_frozen=is_frozen), self.pricing)

    @property
    def uses(self) -> list["Estimator"]:
        """An estimator for each operation that the weight's layouts are chosen for."""
        return [self.doing(LINEAR), self.doing(MATMUL)] if self.problem.is_matrix else [self]

    @cached_property
    def _others(self) -> dict[Operation, "Estimator"]:
        return {}
