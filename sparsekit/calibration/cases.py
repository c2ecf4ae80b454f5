"""The weights and row counts that are timed: an endless, evenly spread and repeatable series."""

import itertools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from ..host import machine

LARGEST_PRODUCT = 5e8  # multiply-adds: a few milliseconds of dense work
SMALLEST, LARGEST = 4e3, 5e6  # weights
_PATTERNS = [
    "unstructured",
    "2:4",
    "unstructured",
    "block",
    "unstructured",
    "skewed",
    "unstructured",
]
_ROW_BANDS = [(1, 1), (2, 12), (13, 80), (81, 1100)]


@dataclass(frozen=True)
class Case:
    shape: tuple[int, int]
    sparsity: float
    pattern: str
    rows: tuple[int, ...]
    working_set: int


def cases() -> Iterator[Case]:
    """Yield cases for a CPU without end. The first few already cover the whole range."""
    for number, (size, aspect, density, *places) in enumerate(spread_points(6)):
        is_cold = number % 3 == 2
        # Leaning towards large weights: they matter most, and have the most regimes.
        weights = between(LARGEST / 25 if is_cold else SMALLEST, LARGEST, size**0.7)
        shape = shape_of(weights, aspect, multiple=4 if number % 5 == 4 else 32)
        most = max(1, int(LARGEST_PRODUCT / weights))
        rows = {min(count, most) for count in in_bands(_ROW_BANDS, [0, *places])}
        # Real row counts are often whole vectors, where kernels are at their best.
        rows = {rounded_to(count, 16) if count > 12 and number % 4 else count for count in rows}
        pattern = _PATTERNS[number % len(_PATTERNS)]
        # Only a weight that is large when packed tells what reading from memory costs.
        sparsest = 0.08 if is_cold else 0.003
        sparsity = 0.5 if pattern == "2:4" else 1 - between(0.85, sparsest, density**1.6)
        working_set = 4 * machine.caches().l3 + (64 << 20) if is_cold else 0
        yield Case(shape, sparsity, pattern, tuple(sorted(rows)), working_set)


def spread_points(dimensions: int) -> Iterator[np.ndarray]:
    """Points without end, evenly spread over the unit cube."""
    strides = np.sqrt([2, 3, 5, 7, 11, 13, 17, 19, 23, 29, 31][:dimensions])
    return ((0.5 + number * strides) % 1 for number in itertools.count())


def shape_of(weights: float, aspect: float, multiple: int) -> tuple[int, int]:
    n_out = (weights * between(1 / 5, 5, aspect)) ** 0.5
    return rounded_to(n_out, multiple), rounded_to(weights / n_out, multiple)


def in_bands(bands: Sequence[tuple[int, int]], places: Sequence[float]) -> list[int]:
    return [round(between(*band, at)) for band, at in zip(bands, places, strict=True)]


def between(low: float, high: float, place: float) -> float:
    return float(low * (high / low) ** place)


def rounded_to(count: float, multiple: int) -> int:
    return max(1, round(count / multiple)) * multiple
