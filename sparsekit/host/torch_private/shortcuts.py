"""Private functions of torch's that only save time. Each is tried out on first use."""

import collections
import functools
import sys
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from ...errors import warn
from ..concurrency import in_new_thread
from . import REMEDY, example

Check = Callable[..., bool]


def likeness(*tensors: Tensor) -> Check | None:
    """One quick test that other tensors are like these, in the same state of torch.

    It compares class, dtype, device, layout, shape and strides, and every mode that takes part in
    dispatch: autocast, tracing, transforms and so on.
    """
    return _guard(*tensors) if works("guards") else None


def allocator(
    shape: Sequence[int], strides: Sequence[int], dtype: torch.dtype
) -> Callable[[], Tensor]:
    """A function that does what `torch.empty_strided` does on the CPU, in less time."""
    if not works("allocation"):
        return functools.partial(torch.empty_strided, shape, strides, dtype=dtype, device="cpu")
    return functools.partial(_guards()._empty_strided_cpu, tuple(shape), tuple(strides), dtype)


def direct_apply(function: type[torch.autograd.Function]) -> Callable[..., Tensor]:
    """`function.apply` without its Python wrapper, which only serves functorch's transforms."""
    return super(torch.autograd.Function, function).apply  # type: ignore[misc]


def has_aliases(tensor: Tensor) -> bool | None:
    """Whether any other tensor, array or storage object shares its memory; None if unknown."""
    if not works("alias counts"):
        return None
    return _count_holders(tensor) != _holders_when_alone()


def versions(tables: Sequence[dict[Any, Any]]) -> object:
    """Something that equals an earlier result only if none of these dicts has changed since."""
    return list(map(_guards().dict_version, tables)) if works("dict versions") else object()


def _guards() -> Any:
    return torch._C._dynamo.guards


def _guard(*tensors: Tensor) -> Check:
    sizes, strides = [list(t.shape) for t in tensors], [list(t.stride()) for t in tensors]
    guards = _guards().TensorGuards(
        *tensors, dynamic_dims_sizes=sizes, dynamic_dims_strides=strides
    )
    return guards.check


def _count_holders(tensor: Tensor) -> tuple[int, int]:
    storage = tensor.untyped_storage()
    return torch._C._storage_Use_Count(storage._cdata), sys.getrefcount(storage)


@functools.cache
def _holders_when_alone() -> tuple[int, int]:
    return _count_holders(example())


def _try_guards() -> bool:
    x = example()
    unlike = [x.double(), x.T, x[:1], x[0], x.to("meta"), nn.Parameter(x, False), None]
    unlike += [torch._neg_view(x), torch._efficientzerotensor(2, 2, dtype=x.dtype, device="cpu")]
    check = _guard(x)
    with torch.autocast("cpu", enabled=not torch.is_autocast_enabled("cpu")):
        ignores_modes = check(x)
    return check(x.clone()) and not ignores_modes and not any(map(check, unlike))


def _try_allocation() -> bool:
    y = _guards()._empty_strided_cpu((2, 3), (3, 1), torch.bfloat16)
    return (y.shape, y.stride(), y.dtype, y.is_cpu) == ((2, 3), (3, 1), torch.bfloat16, True)


def _try_alias_counts() -> bool:
    """A miscount would give stale answers in silence, so every kind of alias must be noticed."""
    ways_to_hold: list[Callable[[Tensor], object]] = [
        Tensor.detach,
        lambda tensor: tensor.detach()[1:],
        lambda tensor: tensor.detach().numpy(),
        lambda tensor: tensor.detach().untyped_storage(),
    ]
    tensor, alone = example(), _holders_when_alone()
    for hold in ways_to_hold:
        alias = hold(tensor)
        is_noticed = _count_holders(tensor) != alone
        del alias
        if not is_noticed or _count_holders(tensor) != alone:
            return False
    return True


def _try_dict_versions() -> bool:
    table: dict[str, int] = collections.OrderedDict()
    seen = [_guards().dict_version(table)]
    for change in (lambda: table.update(a=1), lambda: table.update(a=2), lambda: table.pop("a")):
        change()
        seen.append(_guards().dict_version(table))
    return len(set(seen)) == len(seen) and _guards().dict_version(table) == seen[-1]


_SHORTCUTS = {
    "dict versions": (_try_dict_versions, "each call of a frozen model takes milliseconds longer"),
    "guards": (_try_guards, "each call takes a few microseconds longer"),
    "allocation": (_try_allocation, "each call takes a microsecond longer"),
    "alias counts": (_try_alias_counts, "a layer that was written to runs dense until `convert`"),
}
_outcomes: dict[str, bool] = {}


def works(shortcut: str) -> bool:
    """Whether a shortcut behaves as it should. The first answer of no comes with a warning."""
    if shortcut not in _outcomes:
        attempt, cost = _SHORTCUTS[shortcut]
        try:
            _outcomes[shortcut] = in_new_thread(attempt)  # where no mode of the caller's is on
        except (AttributeError, RuntimeError, TypeError):
            _outcomes[shortcut] = False
        if not _outcomes[shortcut]:
            message = f"torch {torch.__version__} has changed its {shortcut}, so {cost}. {REMEDY}."
            warn(message)
    return _outcomes[shortcut]
