"""Find the methods and class constants that a module's `forward` may use."""

import inspect
from collections.abc import Iterator
from typing import Any


def members(kind: type) -> Iterator[tuple[type, str, Any]]:
    """Each one's class, name and value, overridden ones too. Those of torch's own are left out."""
    owners = [each for each in kind.__mro__ if not each.__module__.startswith("torch.nn.")]
    names = ["forward"]
    for name in names:
        for owner in (each for each in owners if name in vars(each)):
            member = vars(owner)[name]
            yield owner, name, member
            if inspect.isfunction(member):
                names += [each for each in member.__code__.co_names if each not in names]
