"""A layer's weight: packed, or lent out as a dense buffer, and never stale.

Writes through `weight.data` or a view leave no trace that could be checked at the next call. So
whoever might write is lent a real dense buffer, and the packed copy is dropped. The layer runs on
that buffer for as long as anything else can reach it, and then packs it again.
"""

import os
import secrets
import threading
import weakref

import torch
from torch import Tensor

from .. import dispatch
from ..dispatch import Use
from ..errors import OperandError
from ..host import devices
from ..options import Options
from ..planned import PlannedWeight, pack, unanalysed
from ..weights.matrix import DenseMatrix
from . import aliases

_storages: "weakref.WeakValueDictionary[int, WeightStorage]" = weakref.WeakValueDictionary()


class WeightStorage:
    """Holds either `packed`, which is (out, in), or a dense buffer in the layer's own order."""

    def __init__(
        self, held: Tensor | PlannedWeight, options: Options, use: Use, foreign: bool = False
    ) -> None:
        """Adopts the memory of a tensor. A `foreign` one is never known to be unshared."""
        self.options, self.use = options, use
        self.lock = threading.RLock()
        self.packed: PlannedWeight | None = None
        self._buffer: Tensor | None = None
        self._on_buffer: PlannedWeight | None = None
        self._foreign = foreign
        if isinstance(held, PlannedWeight):
            self.packed = held
        else:
            self.adopt(held)
        key = secrets.randbits(63)  # so that one from another process finds nothing
        _storages[key] = self
        with dispatch.unwatched():
            self.handle = torch.tensor([key], device="cpu")  # stands for it in compiled graphs

    @staticmethod
    def behind(handle: Tensor) -> "WeightStorage":
        storage = _storages.get(int(handle))
        if storage is None:
            raise OperandError(
                "this graph was traced from a packed weight that no longer exists; trace the model "
                "again, after sparsekit.restore(model) if the graph is for another process"
            )
        return storage

    @property
    def nbytes(self) -> int:
        with self.lock:
            held = self._buffer if self.packed is None else self.packed
            assert held is not None
            return held.nbytes

    @dispatch.uncompiled
    def read(self) -> Tensor:
        """The values, for an operation that neither writes to them nor keeps them."""
        with self.lock, dispatch.unwatched():
            if self.packed is not None:
                return self.use.orient(self.packed.readable()).contiguous().detach()
            assert self._buffer is not None
            return self._buffer.detach()

    @dispatch.uncompiled
    def lend(self, unpacked: Tensor | None = None) -> Tensor:
        """An alias of the dense buffer, which may be written to at any time.

        `unpacked` is what `read` returned, if a view of that has already been made.
        """
        with self.lock:
            if self.packed is not None:
                self.adopt(self.read() if unpacked is None else unpacked)
            return self.read()

    def adopt(self, buffer: Tensor) -> None:
        with self.lock, dispatch.unwatched():
            self._buffer, self._on_buffer, self.packed = buffer.data, None, None

    @dispatch.uncompiled
    def successor(self, buffer: Tensor) -> "WeightStorage":
        """A storage for `weight.data = buffer`. `weight.data += delta` assigns our own buffer."""
        with self.lock:
            is_ours = self._buffer is not None and aliases.share_memory(buffer, self._buffer)
            foreign = self._foreign if is_ours else aliases.is_foreign(buffer)
            foreign = foreign or (0 in buffer.stride() and buffer.numel() > 1)  # it aliases itself
        return WeightStorage(buffer, self.options, self.use, foreign)

    @dispatch.uncompiled
    def settle(self) -> PlannedWeight:
        """What to run now. Unless that is `packed`, hold the lock while running it: two calls at
        once would take each other's temporary views for borrowers."""
        with self.lock:
            if self.packed is not None:
                return self.packed
            assert self._buffer is not None
            # A CUDA graph goes on reading the buffer, so that must then never be packed away.
            self._foreign = self._foreign or devices.is_capturing(self._buffer.device)
            with dispatch.unwatched():
                if self._foreign or aliases.is_shared(self._buffer):
                    if self.use.transposed:  # not kept: its view would count as a borrower
                        return unanalysed(self._buffer.T, self.options)
                    self._on_buffer = self._on_buffer or unanalysed(self._buffer, self.options)
                    return self._on_buffer
                return self.pack(owned=True, may_time=False)  # this may be a forward call

    def pack(self, owned: bool, may_time: bool = True) -> PlannedWeight:
        """Pack the buffer and let go of it. If that fails, the buffer stays."""
        assert self._buffer is not None
        with self.lock, dispatch.unwatched():
            self.packed = pack(matrix_for(self._buffer, self.use, owned), self.options, may_time)
            self._buffer = self._on_buffer = None
            self._foreign = False
            return self.packed

    def refill(self, other: "WeightStorage") -> None:
        """Take the values and the plan of a storage with the same shape, dtype and device."""
        with self.lock, dispatch.unwatched():
            self.options, self.use = other.options, other.use
            if self.is_borrowed:
                self.read().copy_(other.read())
            else:
                self.packed, self._buffer, self._foreign = other.packed, None, False
            self._on_buffer = None

    @property
    def is_borrowed(self) -> bool:
        """Whether an alias of the buffer is known to be alive."""
        with self.lock:
            return (
                self._buffer is not None
                and not self._foreign
                and aliases.can_count()
                and aliases.is_shared(self._buffer)
            )


def matrix_for(values: Tensor, use: Use, owned: bool = False) -> DenseMatrix:
    """A layer's values as (out, in)."""
    if use.transposed:
        return DenseMatrix(values.T.clone(memory_format=torch.contiguous_format), owned=True)
    return DenseMatrix(values, owned)


def _replace_locks() -> None:
    for storage in _storages.values():
        storage.lock = threading.RLock()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_replace_locks)
