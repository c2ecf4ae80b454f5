"""The errors and warnings that sparsekit raises."""

import contextlib
import itertools
import re
import sys
import traceback
import warnings
from collections.abc import Iterator, Mapping

_NO_MEMORY = "(can't|Cannot) allocate memory|not enough memory|bad_alloc"


class SparsekitError(Exception):
    """Base class of every error that sparsekit raises on purpose."""


class UnsupportedError(SparsekitError):
    """No requested backend can take this weight; `reasons` maps each backend to why not."""

    def __init__(self, message: str, reasons: Mapping[str, str] | None = None) -> None:
        super().__init__(message)
        self.reasons = dict(reasons or {})


class InvalidValueError(SparsekitError, ValueError):
    """An option, a sparse matrix or a file holds a value that cannot be used."""


class InvalidTypeError(SparsekitError, TypeError):
    """An argument is of a kind that sparsekit does not take."""


class OperandError(SparsekitError, RuntimeError):
    """The operands of a product do not fit together. `nn.Linear` raises RuntimeError here too."""


class ShapeError(OperandError, ValueError):
    """The operands' shapes do not fit: a RuntimeError to torch, and a ValueError to scipy."""


class DtypeError(InvalidTypeError, OperandError):
    """A weight's dtype cannot be used: a RuntimeError to torch, and a TypeError to NumPy."""


class KernelError(SparsekitError, RuntimeError):
    """A kernel could not be compiled. Products and packing catch it, and run dense instead."""

    compiler = "numba"


class GpuKernelError(KernelError):
    """A Triton kernel could not be compiled, or failed its trial."""

    compiler = "Triton"


class SparsekitWarning(UserWarning):
    """The work was done, but not all as it was asked for. docs/api.md lists the kinds."""


@contextlib.contextmanager
def naming_lack_of_memory() -> Iterator[None]:
    """Turn a failed allocation, which torch calls a RuntimeError, into an error of ours."""
    try:
        yield
    except (MemoryError, RuntimeError) as error:
        if isinstance(error, RuntimeError) and not re.search(_NO_MEMORY, str(error)):
            raise
        raise InvalidValueError("there is not enough memory") from None


def warn(message: str) -> None:
    """Give a `SparsekitWarning`, at the nearest line of the caller's own code."""
    modules = (
        frame.f_globals.get("__name__", "") for frame, _ in traceback.walk_stack(sys._getframe())
    )
    inside = itertools.takewhile(
        lambda name: name.startswith(("sparsekit.", "torch.", "contextlib")), modules
    )
    warnings.warn(message, SparsekitWarning, stacklevel=len(list(inside)) + 1)
