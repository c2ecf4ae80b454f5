"""Give one module a `forward` of its own, which libraries can inspect as they would the class's."""

import types
from collections.abc import Iterator
from typing import Any, Self

from torch import nn


class Forward:
    """What stands in a module's `forward`. Copies and pickles get one for their own module."""

    def __init__(self, module: nn.Module, inner: Any = None) -> None:
        """`inner` is what stood there before, if that was not the class's method."""
        self.module, self.inner = module, inner

    @classmethod
    def wrap(cls, module: nn.Module) -> None:
        vars(module)["forward"] = cls(module, vars(module).get("forward"))

    @classmethod
    def within(cls, model: nn.Module) -> Iterator[Self]:
        """Each one of this class in a model."""
        for module in model.modules():
            forward = vars(module).get("forward")
            while isinstance(forward, Forward):
                if isinstance(forward, cls):
                    yield forward
                forward = forward.inner

    @classmethod
    def unwrap(cls, model: nn.Module) -> None:
        for own in map(vars, model.modules()):
            if isinstance(forward := own.get("forward"), cls):
                del own["forward"]
                own.update({} if forward.inner is None else {"forward": forward.inner})

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self.module, self.inner)

    @property
    def __wrapped__(self) -> Any:
        return self.inner or types.MethodType(type(self.module).forward, self.module)

    def __getattr__(self, name: str) -> Any:
        if name in ("__code__", "__name__", "__qualname__"):
            return getattr(self.__wrapped__, name)
        raise AttributeError(name)


def call_inner(module: nn.Module, inner: Any, args: Any, kwargs: Any) -> Any:
    return (
        type(module).forward(module, *args, **kwargs) if inner is None else inner(*args, **kwargs)
    )
