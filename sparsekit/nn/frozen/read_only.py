"""Make every way of changing a frozen weight an error, where the change would otherwise be lost."""

from typing import Any

import numpy as np
import torch
from torch import Tensor

from ...errors import OperandError
from ...host import nested, torch_private
from ...host.modes import uncompiled
from ..tensor import aliases


def refusal() -> OperandError:
    return OperandError(
        "this weight is frozen, so it cannot be written to, replaced or trained; call "
        "sparsekit.restore(model) first, and freeze it again afterwards"
    )


class ReadOnly(Tensor):
    """A copy of a frozen weight's values that refuses writes: its `.data`, views and state."""

    __torch_function__ = torch_private.no_torch_function
    refusal = staticmethod(refusal)

    @staticmethod
    def __new__(cls, values: Tensor, requires_grad: bool = False) -> Any:
        with torch.inference_mode(False):  # a view of a normal tensor must be one too
            return torch_private.make_subclass(cls, values, requires_grad)

    @classmethod
    @uncompiled
    def __torch_dispatch__(  # type: ignore[override]
        cls, func: Any, types: Any, args: Any = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        kwargs = kwargs or {}
        declared = func._schema.arguments
        given = dict(zip([each.name for each in declared], args, strict=False)) | kwargs
        written = [given.get(e.name) for e in declared if e.alias_info and e.alias_info.is_write]
        # The collectives do not declare their writes.
        if func.namespace == "c10d" or any(isinstance(e, cls) for e in nested.leaves(written)):
            raise cls.refusal()
        own = [each for each in nested.leaves((args, kwargs)) if isinstance(each, cls)]
        args, kwargs = nested.replaced((args, kwargs), cls, cls._values)

        def guarded(result: Tensor) -> Tensor:
            is_view = result.layout is torch.strided and not result.is_nested
            is_view = is_view and any(aliases.share_storage(result, each) for each in own)
            return cls(result) if is_view else result

        return nested.replaced(func(*args, **kwargs), Tensor, guarded)

    def __setattr__(self, name: str, value: Any) -> None:
        if name != torch_private.PARAMETER_FLAG:
            return super().__setattr__(name, value)
        # `nn.Parameter(values)` is someone else's weight, as after `load_state_dict(assign=True)`.
        torch.utils.swap_tensors(self, torch.nn.Parameter(self._values(), self.requires_grad))

    def _values(self) -> Tensor:
        with torch_private.without_subclass_dispatch(), torch.inference_mode(False):
            return torch_private.make_subclass(Tensor, self)

    def numpy(self, *, force: bool = False) -> np.ndarray:
        array = self._values().numpy(force=force)
        array.flags.writeable = False
        return array

    def __array__(self, *args: Any, **kwargs: Any) -> np.ndarray:
        return np.asarray(self.numpy(), *args, **kwargs)

    def __dlpack__(self, **kwargs: Any) -> Any:
        return self.clone().__dlpack__(**kwargs)

    def tolist(self) -> Any:
        return self._values().tolist()

    def __repr__(self) -> str:  # type: ignore[override]
        return repr(self._values())

    def __deepcopy__(self, memo: dict[int, Any]) -> Tensor:
        return self.clone()

    def __reduce_ex__(self, protocol: Any) -> Any:
        return self.clone().__reduce_ex__(protocol)


class LockedParameters(dict[str, Any]):
    """A frozen layer's table of parameters, in which the weight cannot be replaced.

    A compiled graph never looks at that entry, so it would go on with the old weight. Assignment,
    pruning, parametrising and `functional_call` all end here. sparsekit itself uses `update`.
    """

    @uncompiled
    def __setitem__(self, name: str, value: Any) -> None:
        old = self.get(name, value)
        # torch.export puts a fake weight here for a while, and pruning starts with `weight_orig`.
        is_traced = any(getattr(each, "is_traced", False) for each in (old, value))
        if name == "weight_orig" or (name == "weight" and old is not value and not is_traced):
            raise refusal()
        super().__setitem__(name, value)

    def __delitem__(self, name: str) -> None:
        if name == "weight":
            raise refusal()
        super().__delitem__(name)
