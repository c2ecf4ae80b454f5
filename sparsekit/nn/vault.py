"""A layer's weight: packed, or lent out as a dense buffer, and never stale.

Writes through `weight.data` or a view leave no trace that could be checked at the next call. So
whoever might write is lent a real dense buffer, and the packed copy is dropped. The layer runs on
that buffer for as long as anything else can reach it, and then packs it again.
"""

import dataclasses
import os
import threading
import weakref

from torch import Tensor

from .. import calling
from ..matrix import DenseMatrix
from ..options import Options
from ..packed import PackedWeight, pack, unanalysed
from . import aliases

_vaults: "weakref.WeakSet[Vault]" = weakref.WeakSet()


class Vault:
    """Holds either `packed` or a dense buffer."""

    def __init__(
        self, buffer: Tensor, options: Options, keep_pattern: bool, foreign: bool = False
    ) -> None:
        """Adopts the memory of `buffer`. A `foreign` one is never known to be unshared."""
        self.options, self.keep_pattern = options, keep_pattern
        self.lock = threading.RLock()
        self.packed: PackedWeight | None = None
        self._buffer: Tensor | None = None
        self._on_buffer: PackedWeight | None = None
        self._foreign = foreign
        self.adopt(buffer)
        _vaults.add(self)

    @property
    def nbytes(self) -> int:
        with self.lock:
            held = self._buffer if self.packed is None else self.packed
            assert held is not None
            return held.nbytes

    def read(self) -> Tensor:
        """The values, for an operation that neither writes to them nor keeps them."""
        with self.lock, calling.unwatched():
            held = self._buffer if self.packed is None else self.packed._readable()
            assert held is not None
            return held.detach()

    def lend(self, unpacked: Tensor | None = None) -> Tensor:
        """An alias of the dense buffer, which may be written to at any time.

        `unpacked` is what `read` returned, if a view of that has already been made.
        """
        with self.lock:
            if self.packed is not None:
                self.adopt(self.read() if unpacked is None else unpacked)
            return self.read()

    def adopt(self, buffer: Tensor) -> None:
        with self.lock, calling.unwatched():
            self._buffer, self._on_buffer, self.packed = buffer.data, None, None

    def successor(self, buffer: Tensor) -> "Vault":
        """A vault for `weight.data = buffer`. `weight.data += delta` assigns our own buffer."""
        with self.lock:
            is_ours = self._buffer is not None and aliases.share_memory(buffer, self._buffer)
            foreign = self._foreign if is_ours else aliases.is_foreign(buffer)
        return Vault(buffer, self.options, self.keep_pattern, foreign)

    def settle(self) -> PackedWeight:
        """What to run now. Unless that is `packed`, hold the lock while running it: two calls at
        once would take each other's temporary views for borrowers."""
        with self.lock:
            if self.packed is not None:
                return self.packed
            assert self._buffer is not None
            with calling.unwatched():
                if self._foreign or aliases.is_shared(self._buffer):
                    self._on_buffer = self._on_buffer or unanalysed(self._buffer, self.options)
                    return self._on_buffer
                # This may be a forward call, and nothing is ever timed inside one.
                return self.pack(dataclasses.replace(self.options, measure=False), owned=True)

    def pack(self, options: Options, owned: bool) -> PackedWeight:
        """Pack the buffer and let go of it. If that fails, the buffer stays."""
        assert self._buffer is not None
        with self.lock, calling.unwatched():
            self.packed = pack(DenseMatrix(self._buffer, owned), options)
            self._buffer = self._on_buffer = None
            return self.packed


def _replace_locks() -> None:
    for vault in _vaults:
        vault.lock = threading.RLock()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_replace_locks)
