"""The options, which mean the same wherever they are taken.

An option is a field of `Options` and a key of one of the `Arguments` types. Public functions take
them as `**options`, so one that was not given is simply absent, and `Options.updated` leaves it be.
"""

import dataclasses
import difflib
import inspect
import math
import numbers
import textwrap
import typing
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple, TypeAlias, TypedDict, TypeVar

from .backends.registry import requested
from .errors import InvalidTypeError, InvalidValueError
from .migrations import Renamed
from .weights.formats import Format, quantized_names

Function = TypeVar("Function", bound=Callable[..., Any])
Given: TypeAlias = Mapping[str, Any]
"""The options that a caller gave, with checked values."""

DEFAULT_ROWS = (1, 16, 128, 1024)
FEW_ROWS = 4  # weighed with those: a layout can be the best at 1 and 16 rows, and poor between them


class WeightArguments(TypedDict, total=False):
    """The options of a weight, as callers give them."""

    rows: int | Iterable[int] | None
    backend: str | None
    memory_budget: float
    working_set: int | None
    measure: bool
    quantize: str | None


class LayerArguments(WeightArguments, total=False):
    """The options of a layer or a model."""

    keep_pattern: bool


def _row_counts(name: str, rows: Any) -> tuple[int, ...]:
    if rows is None:
        return DEFAULT_ROWS
    if hasattr(rows, "tolist"):  # an array or a tensor, perhaps with no dimensions
        rows = rows.tolist()
    counts = {checked_rows(count, 1) for count in (rows if isinstance(rows, Iterable) else [rows])}
    if not counts:
        raise InvalidValueError(f"{name} is empty; give at least one row count, or leave it out")
    return tuple(sorted(counts))


def checked_rows(rows: Any, least: int) -> int:
    if isinstance(rows, bool) or not isinstance(rows, numbers.Integral):
        raise InvalidTypeError(f"rows holds {rows!r}; give row counts as integers")
    if int(rows) < least:
        raise InvalidValueError(f"rows holds {rows}; give row counts of {least} or more")
    return int(rows)


def _backend_name(_: str, backend: Any) -> str | None:
    requested(backend)
    return backend


def _format_name(name: str, value: Any) -> str | None:
    if not (value is None or (isinstance(value, str) and value in quantized_names())):
        kind = InvalidValueError if isinstance(value, str) else InvalidTypeError
        raise kind(f"{name} is {value!r}; give {', '.join(map(repr, quantized_names()))} or None")
    return value


def _multiple(name: str, value: Any) -> float:
    if not _number(name, value) > 0:
        raise InvalidValueError(f"{name} is {value}; give a positive multiple of the dense bytes")
    return float(value)


def _byte_count(name: str, value: Any) -> int | None:
    if value is None:
        return None
    if not 0 <= _number(name, value) < math.inf:
        raise InvalidValueError(f"{name} is {value}; give a number of bytes, 0 or more")
    return int(value)


def _flag(name: str, value: Any) -> bool:
    if value not in (True, False):
        raise InvalidTypeError(f"{name} is {value!r}; give True or False")
    return bool(value)


def _number(name: str, value: Any) -> float:
    if isinstance(value, bool) or not isinstance(value, numbers.Real):
        raise InvalidTypeError(f"{name} is {value!r}; give a number")
    return float(value)


def _option(default: Any, check: Callable[[str, Any], Any], meaning: str) -> Any:
    """A field of `Options`. `default` is as signatures show it, before `check` has seen it."""
    facts = {"default": default, "check": check, "meaning": meaning}
    return dataclasses.field(default=check("", default), metadata=facts)


@dataclass(frozen=True)
class Options(Renamed):
    """The value of every option. Released pickles hold it, so each field needs a default."""

    rows: tuple[int, ...] = _option(
        None, _row_counts, "The row count or counts to plan for; by default 1, 16, 128 and 1,024."
    )
    backend: str | None = _option(
        None, _backend_name, 'Force one of `backend_names()`, or "numba" or "triton" for our own.'
    )
    memory_budget: float = _option(
        1.0, _multiple, "The most storage to hold, as a multiple of the dense weight's bytes."
    )
    working_set: int | None = _option(
        None,
        _byte_count,
        "Bytes of weights used between two calls; by default, all that are given.",
    )
    measure: bool = _option(False, _flag, "Time the close candidates now, and keep the winner.")
    keep_pattern: bool = _option(False, _flag, "Keep the weight's zeros through training.")
    quantize: str | None = _option(
        None, _format_name, '"int8" rounds the weight to bytes, and on a CPU each input too.'
    )
    # `freeze` sets these two. Callers cannot give them.
    frozen: bool = False
    generates: bool = False  # it is planned for `generate`: many calls of one row to each prompt

    def weighed_rows(self, format: Format) -> tuple[int, ...]:
        """The row counts over which the layouts of a weight in this format are compared.

        Only floats change kernels between 1 row and 16, and only `rows` themselves are ever timed.
        """
        is_unknown = self.rows == DEFAULT_ROWS and not (
            self.measure or self.generates or format.is_quantized
        )
        return tuple(sorted((*self.rows, FEW_ROWS))) if is_unknown else self.rows

    def updated(self, given: Given) -> "Options":
        """These options, with each one that was given in place of its own."""
        generates = self.generates and "rows" not in given
        return dataclasses.replace(self, **{"generates": generates, **given})

    def in_floats(self) -> "Options":
        """Without `quantize`, and without a forced backend, which may be for int8 alone."""
        return dataclasses.replace(self, quantize=None, backend=None)

    def thawed(self) -> "Options":
        """These options, for a layer that is not frozen."""
        return dataclasses.replace(self, frozen=False, generates=False)


_FIELDS = {field.name: field.metadata for field in dataclasses.fields(Options)}


def checked(arguments: Mapping[str, Any], allowed: type = LayerArguments) -> Given:
    """Check the options that a caller gave, against the keys of `allowed`."""
    names = list(allowed.__annotations__)
    for name in arguments.keys() - set(names):
        near = "".join(f" Did you mean {m!r}?" for m in difflib.get_close_matches(name, names, 1))
        raise InvalidTypeError(
            f"unexpected keyword argument {name!r}.{near} The options are: {', '.join(names)}"
        )
    return {n: _FIELDS[n]["check"](n, arguments[n]) for n in names if n in arguments}


def takes_options(function: Function) -> Function:
    """Spell a function's `**options` out in its signature and its docstring.

    If they are of `Any` type, they are a layer's options and more, and stay in the signature too.
    """
    signature = inspect.signature(function)
    *own, options = signature.parameters.values()
    others = [options] if options.annotation is Any else []
    (allowed,) = (LayerArguments,) if others else typing.get_args(options.annotation)
    spelled = [
        inspect.Parameter(
            name, inspect.Parameter.KEYWORD_ONLY, default=_FIELDS[name]["default"], annotation=kind
        )
        for name, kind in allowed.__annotations__.items()
    ]
    function.__signature__ = signature.replace(parameters=[*own, *spelled, *others])  # type: ignore[attr-defined]
    meanings = "\n".join(f"{each.name}: {_FIELDS[each.name]['meaning']}" for each in spelled)
    text = inspect.cleandoc(function.__doc__ or "")
    function.__doc__ = f"{text}\n\nOptions:\n{textwrap.indent(meanings, '    ')}\n"
    return function


class Use(NamedTuple):
    """How a layer uses its weight: all that a compiled graph needs to know of the options."""

    keep_pattern: bool = False  # its gradient is masked
    transposed: bool = False  # it is stored as (in, out)
    stride: tuple[int, ...] = ()  # a convolution's, when it was planned; empty for a linear layer

    def orient(self, matrix: Any) -> Any:
        """A view of a linear layer's weight, from the stored order to (out, in), or back."""
        return matrix.T if self.transposed else matrix


AS_USUAL = Use()
