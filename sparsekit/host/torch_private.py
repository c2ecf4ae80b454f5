"""Two of torch's own fast paths, which save a small layer more time than its product takes.

Both are private. Each is tried out on first use, and where it is missing or behaves otherwise, the
public and slower way is taken.
"""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

Check = Callable[..., bool]


def likeness(*tensors: Tensor) -> Check | None:
    """One quick test that other tensors are like these, in the same state of torch.

    It compares class, dtype, device, layout, shape and strides, and every mode that takes part in
    dispatch: autocast, tracing, transforms and so on.
    """
    return _guard(*tensors) if _guards_work() else None


def allocator(shape: tuple[int, ...], dtype: torch.dtype) -> Callable[[], Tensor]:
    """`torch.empty` on the CPU."""
    if not _allocation_works():
        return functools.partial(torch.empty, shape, dtype=dtype, device="cpu")
    strides = [1]
    for size in shape[:0:-1]:
        strides.insert(0, strides[0] * size)
    return functools.partial(_private()._empty_strided_cpu, tuple(shape), tuple(strides), dtype)


def _private() -> Any:
    return torch._C._dynamo.guards


def _guard(*tensors: Tensor) -> Check:
    sizes, strides = [list(t.shape) for t in tensors], [list(t.stride()) for t in tensors]
    return (
        _private()
        .TensorGuards(*tensors, dynamic_dims_sizes=sizes, dynamic_dims_strides=strides)
        .check
    )


@functools.cache
def _guards_work() -> bool:
    x = torch.zeros(2, 2, dtype=torch.float32, device="cpu")
    others = [
        x.double(),
        x.T,
        x[:1],
        x[0],
        x.to("meta"),
        torch._neg_view(x),
        torch.nn.Parameter(x, False),
        None,
    ]
    try:
        check = _guard(x)
        with torch.autocast("cpu", enabled=not torch.is_autocast_enabled("cpu")):
            ignores_modes = check(x)
        return check(x.clone()) and not ignores_modes and not any(map(check, others))
    except (AttributeError, RuntimeError, TypeError):
        return False


@functools.cache
def _allocation_works() -> bool:
    try:
        y = _private()._empty_strided_cpu((2, 3), (3, 1), torch.bfloat16)
        return (y.shape, y.stride(), y.dtype, y.is_cpu) == ((2, 3), (3, 1), torch.bfloat16, True)
    except (AttributeError, RuntimeError, TypeError):
        return False


def cusparselt_product(
    packed: Tensor, x: Tensor, bias: Tensor | None, algorithm: tuple[Any, ...]
) -> Tensor:
    """`F.linear` with a weight that cuSPARSELt compressed. The result is contiguous."""
    return torch._cslt_sparse_mm(packed, x.T, bias, None, None, True, *algorithm)


def cusparselt_search(packed: Tensor, x: Tensor) -> tuple[int, ...]:
    """The `algorithm` that the library finds fastest for that product. It may spoil `packed`."""
    search = torch._C._cusparselt.mm_search  # type: ignore[attr-defined]
    return tuple(search(packed, x.T, None, None, None, True)[:3])
