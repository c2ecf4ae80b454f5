"""Two places where a packed weight's own class has no say, and torch has to be told of it."""

from multiprocessing.reduction import ForkingPickler
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ..errors import OperandError
from ..weights.matrix import from_raw_bits, raw_bits
from .weight import SparseWeight, rebuilt


def _send(weight: SparseWeight) -> tuple[Any, ...]:
    """To another process. torch would put the values in shared memory, where they could never be
    packed again, and which lasts only as long as the tensor that was unpacked for this."""
    rebuild, (values, *rest) = weight.__reduce_ex__(0)
    if weight.backing.packed is None:
        return rebuild, (values, *rest)
    return _receive, (raw_bits(values.cpu()), values.dtype, values.device, *rest)


def _receive(bits: np.ndarray, dtype: torch.dtype, device: torch.device, *rest: Any) -> Any:
    return rebuilt(from_raw_bits(bits, dtype).to(device, copy=True), *rest)


def _guard_data_assignment() -> torch.library.Library:
    """`other.data = weight` would give `other` no memory, and reading it would crash the process.

    The one operator that torch calls on the way is its test of whether the two are compatible.
    """
    test, key = torch.ops.aten._has_compatible_shallow_copy_type.default, "PythonTLSSnapshot"
    usual = torch.library.get_kernel(test, key)  # only tensor subclasses and modes reach it

    def check(keys: Any, target: Tensor, source: Tensor) -> bool:
        if isinstance(source, SparseWeight) and not isinstance(target, SparseWeight):
            raise OperandError(
                "a packed weight has no memory for another tensor to take over; assign its `.data`"
            )
        return usual.call_boxed(keys, target, source)

    library = torch.library.Library("aten", "IMPL")
    library.impl(test, check, key, with_keyset=True)
    return library


ForkingPickler.register(SparseWeight, _send)
_guard = _guard_data_assignment()
