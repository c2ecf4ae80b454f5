"""The override of a torch operator that keeps `other.data = weight` from crashing the process."""

import functools
from typing import Any

import torch
from torch import Tensor

from ...errors import OperandError
from ...host import torch_private
from ...host.concurrency import Lock

_lock = Lock()


def guard_data_assignment(kind: type) -> None:
    """Make it an error for another tensor to take over a `kind`'s memory, since it has none.

    The override holds for the whole process, so it is made only once there is such a tensor.
    """
    with _lock.current:
        _override(kind)


@functools.cache
def _override(kind: type) -> torch.library.Library:
    """Wrap the one operator that torch calls on the way: its test that the two are compatible."""
    test = torch_private.data_assignment_test
    key = "PythonTLSSnapshot"  # only tensor subclasses and modes reach it
    usual = torch.library.get_kernel(test, key)

    def check(keys: Any, target: Tensor, source: Tensor) -> bool:
        if isinstance(source, kind) and not isinstance(target, kind):
            raise OperandError(
                "a packed weight has no memory for another tensor to take over; assign its `.data`"
            )
        return usual.call_boxed(keys, target, source)

    library = torch.library.Library("aten", "IMPL")
    library.impl(test, check, key, with_keyset=True)
    return library
