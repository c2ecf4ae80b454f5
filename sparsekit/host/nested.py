"""The values inside nested containers, as a call's arguments and results are."""

import copy
import dataclasses
import operator
from collections.abc import Callable, Iterable, Mapping, MutableMapping
from typing import Any

from torch import Tensor

_LEAVES = Tensor, int, float, type(None)
_PLAIN = list, tuple  # these take a shorter way, since every operator on a packed weight has some


def branches(tree: Any) -> Iterable[tuple[Any, Any]] | None:
    """The keys and values of a list, tuple, mapping or dataclass; None for anything else."""
    if isinstance(tree, _LEAVES):  # which is quicker to tell than that it is no mapping
        return None
    if isinstance(tree, list | tuple):
        return zip(getattr(tree, "_fields", range(len(tree))), tree, strict=True)
    if isinstance(tree, Mapping):
        return tree.items()
    if dataclasses.is_dataclass(type(tree)):
        return [(each.name, getattr(tree, each.name, None)) for each in dataclasses.fields(tree)]
    return None


def leaves(tree: Any) -> list[Any]:
    """Every value that is not itself such a container, in order."""
    if type(tree) not in _PLAIN:
        if (found := branches(tree)) is None:
            return [tree]
        tree = [each for _, each in found]
    flat: list[Any] = []
    for each in tree:
        flat += [each] if isinstance(each, _LEAVES) else leaves(each)
    return flat


def replaced(tree: Any, kind: Any, change: Callable[[Any], Any]) -> Any:
    """A copy of the containers, with `change` applied to each instance of `kind` in them."""
    if isinstance(tree, kind):
        return change(tree)
    if type(tree) in _PLAIN:
        return type(tree)([replaced(each, kind, change) for each in tree])
    if (found := branches(tree)) is None:
        return tree
    new = {key: replaced(each, kind, change) for key, each in found}
    if isinstance(tree, list | tuple):
        return getattr(tree, "_make", type(tree))(list(new.values()))
    if isinstance(tree, Mapping) and not isinstance(tree, MutableMapping):
        return new
    twin = copy.copy(tree)
    put: Any = operator.setitem if isinstance(tree, Mapping) else object.__setattr__
    for key, each in new.items():
        put(twin, key, each)
    return twin
