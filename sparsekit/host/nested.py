"""The values inside nested lists, tuples and mappings, as a call's arguments and results are."""

from collections.abc import Callable, Mapping
from typing import Any


def leaves(tree: Any) -> list[Any]:
    """Every value that is not itself such a container, in order."""
    if isinstance(tree, list | tuple):
        return [leaf for branch in tree for leaf in leaves(branch)]
    return leaves(list(tree.values())) if isinstance(tree, Mapping) else [tree]


def replaced(tree: Any, kind: type, change: Callable[[Any], Any]) -> Any:
    """A copy of plain lists, tuples and dicts, with `change` applied to each instance of `kind`."""
    if isinstance(tree, kind):
        return change(tree)
    if type(tree) in (list, tuple):
        return type(tree)(replaced(branch, kind, change) for branch in tree)
    if type(tree) is dict:
        return {key: replaced(branch, kind, change) for key, branch in tree.items()}
    return tree
