"""The errors and warnings that sparsekit raises."""

from collections.abc import Mapping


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


class SparsekitWarning(UserWarning):
    """Results are right, but something is slower, larger or less sparse than was asked for."""
