"""The planning options, which mean the same wherever they are taken."""

import math
import numbers
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

from .backends.registry import requested
from .errors import InvalidTypeError, InvalidValueError

DEFAULT_ROWS = (1, 16, 128, 1024)


@dataclass(frozen=True)
class Options:
    rows: tuple[int, ...] = DEFAULT_ROWS
    backend: str | None = None
    memory_budget: float = 1.0
    working_set: int | None = None
    measure: bool = False


def checked_options(
    rows: int | Iterable[int] | None,
    backend: str | None,
    memory_budget: float,
    working_set: int | None,
    measure: bool,
) -> Options:
    if rows is None:
        rows = DEFAULT_ROWS
    elif hasattr(rows, "tolist"):  # an array or a tensor, perhaps with no dimensions
        rows = rows.tolist()
    counts = [checked_rows(count, 1) for count in (rows if isinstance(rows, Iterable) else [rows])]
    if not counts:
        raise InvalidValueError("rows is empty; give at least one row count, or leave it out")
    requested(backend)
    if not _number("memory_budget", memory_budget) > 0:
        raise InvalidValueError(
            f"memory_budget is {memory_budget}; give a positive multiple of the dense bytes"
        )
    if working_set is not None and not 0 <= _number("working_set", working_set) < math.inf:
        raise InvalidValueError(f"working_set is {working_set}; give a number of bytes, 0 or more")
    return Options(
        tuple(sorted(set(counts))),
        backend,
        float(memory_budget),
        None if working_set is None else int(working_set),
        checked_flag("measure", measure),
    )


def checked_rows(rows: Any, least: int) -> int:
    if isinstance(rows, bool) or not isinstance(rows, numbers.Integral):
        raise InvalidTypeError(f"rows holds {rows!r}; give row counts as integers")
    if int(rows) < least:
        raise InvalidValueError(f"rows holds {rows}; give row counts of {least} or more")
    return int(rows)


def checked_flag(name: str, value: Any) -> bool:
    if value not in (True, False):
        raise InvalidTypeError(f"{name} is {value!r}; give True or False")
    return bool(value)


def _number(name: str, value: Any) -> float:
    if isinstance(value, bool) or not isinstance(value, numbers.Real):
        raise InvalidTypeError(f"{name} is {value!r}; give a number")
    return float(value)
