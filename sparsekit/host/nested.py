"""The values inside nested containers, as a call's arguments and results are."""

import copy
import dataclasses
import operator
from collections.abc import Callable, Iterable, Mapping, MutableMapping
from typing import Any

from torch import Tensor

_LEAVES = Tensor, int, float, type(None)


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
    found = branches(tree)
    return [tree] if found is None else [leaf for _, each in found for leaf in leaves(each)]


def replaced(tree: Any, kind: Any, change: Callable[[Any], Any]) -> Any:
    """A copy of the containers, with `change` applied to each instance of `kind` in them."""
    if isinstance(tree, kind):
        return change(tree)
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
