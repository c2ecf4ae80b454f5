"""Check a product's dense operands against its weight."""

from typing import Any, Protocol

import torch
from torch import Tensor

from ..errors import InvalidTypeError, OperandError, ShapeError
from ..host import torch_private
from ..weights.matrix import dtype_name
from ..weights.memory import check_memory

Bias = Tensor | None


class Described(Protocol):
    """A weight in any form."""

    @property
    def shape(self) -> tuple[int, ...]: ...
    @property
    def dtype(self) -> torch.dtype: ...
    @property
    def device(self) -> torch.device: ...


def check_tensors(x: Any, bias: Any) -> None:
    operands = {"x": x} if bias is None else {"x": x, "the bias": bias}
    for name, operand in operands.items():
        if not isinstance(operand, Tensor):
            raise InvalidTypeError(
                f"{name} is of type {type(operand).__name__}; pass a tensor (matmul takes arrays)"
            )


def check_width(x: Tensor, weight: Described) -> None:
    shape, (n_out, n_in) = x.shape, weight.shape
    if not shape or shape[-1] != n_in:
        raise ShapeError(
            f"x has shape {tuple(shape)}, and the weight ({n_out}, {n_in}); the last dimension "
            f"of x must be {n_in}"
        )


def check_inner_sizes(a: tuple[int, ...], b: tuple[int, ...]) -> None:
    """Check the shapes of `a @ b`."""
    if not (a and b) or b[-min(len(b), 2)] != a[-1]:
        remedy = f"b must have {a[-1]} rows" if a else "scale by a number with *"
        raise ShapeError(f"a has shape {tuple(a)}, and b {tuple(b)}; {remedy}")


def check_bias(bias: Tensor, result: tuple[int, ...]) -> None:
    """Check that the bias broadcasts to the result's shape."""
    sizes = zip(bias.shape[::-1], result[::-1], strict=False)
    if bias.ndim > len(result) or any(own not in (1, needed) for own, needed in sizes):
        raise ShapeError(
            f"the bias has shape {tuple(bias.shape)}, and the result {result}; "
            f"give a bias of shape ({result[-1]},)"
        )


def check_kind(name: str, tensor: Tensor, weight: Described) -> None:
    """Check its device and dtype."""
    check_device(name, tensor, weight.device)
    if tensor.dtype is not weight.dtype:
        raise _unlike(name, dtype_name(tensor.dtype), dtype_name(weight.dtype), weight.dtype)


def check_device(name: str, tensor: Tensor, device: torch.device) -> None:
    if tensor.device != device:
        raise _unlike(name, f"on {tensor.device}", f"on {device}", repr(str(device)))


def _unlike(name: str, found: str, needed: str, target: Any) -> OperandError:
    return OperandError(
        f"{name} is {found} and the weight is {needed}; convert it with .to({target})"
    )


def check(name: str, tensor: Tensor, weight: Described) -> None:
    """Check that an operand suits the weight, and has memory behind it."""
    check_kind(name, tensor, weight)
    check_memory(name, tensor)


def with_memory(tensor: Tensor) -> Tensor:
    """Real zeros in place of autograd's, which have no memory. A compiled graph can pass those."""
    if torch_private.is_zero_tensor(tensor):
        return torch.zeros(tensor.shape, dtype=tensor.dtype, device=tensor.device)
    return tensor


def autocast_dtype(weight: Described) -> torch.dtype | None:
    """The dtype that autocast wants a product with this weight to have, if it wants any."""
    kind = weight.device.type
    applies = torch.is_autocast_enabled(kind) and weight.dtype is not torch.float64
    return torch.get_autocast_dtype(kind) if applies else None


def autocast_operands(
    x: Tensor, bias: Tensor | None, weight: Described
) -> tuple[Tensor, Tensor | None]:
    """x and the bias in the weight's dtype. Our kernels round only the result under autocast."""

    def cast(tensor: Tensor) -> Tensor:
        is_cast = tensor.is_floating_point() and tensor.dtype is not torch.float64
        return tensor.to(weight.dtype) if is_cast else tensor

    return cast(x), None if bias is None else cast(bias)
