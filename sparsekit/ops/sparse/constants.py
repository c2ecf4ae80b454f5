"""Values that nothing will write to, so that what is worked out from them can be kept."""

from collections.abc import Callable

from torch import Tensor
from torch.utils.weak import WeakIdKeyDictionary

from ...host.modes import unwatched

_derived = WeakIdKeyDictionary()  # by tensor, and then by name


def constant(values: Tensor) -> Tensor:
    """Mark and return values that need no gradient and belong to one pattern."""
    _derived[values] = {}
    return values


def derived(values: Tensor, name: str, make: Callable[[], Tensor]) -> Tensor:
    """What `make` returns. For constant values it is made once, and is constant too."""
    if (known := _derived.get(values)) is None:
        return make()
    if name not in known:
        with unwatched():
            known[name] = constant(make())
    return known[name]
