"""Run a model, and leave it as it was."""

import contextlib
import random
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
from torch import nn

from ..errors import InvalidValueError
from ..host import torch_private
from ..host.concurrency import complete
from .attributes import Copies
from .journal import Journal, undoing_writes


class State:
    """Each module's class and attributes. A model can be put back into it at any time."""

    def __init__(self, model: nn.Module) -> None:
        self._held = [(module, type(module), vars(module)) for module in model.modules()]

    def enter(self) -> None:
        for module, kind, attributes in self._held:
            object.__setattr__(module, "__dict__", attributes)
            object.__setattr__(module, "__class__", kind)

    def enter_a_copy(self, copies: Copies | None = None) -> None:
        """Give each module attributes and containers of its own, by default of the same objects."""
        copies = copies or Copies()
        for module, kind, attributes in self._held:
            object.__setattr__(module, "__dict__", copies.of(attributes))
            object.__setattr__(module, "__class__", kind)


@contextlib.contextmanager
def sandbox(model: nn.Module, is_eager: bool = True) -> Iterator[Journal]:
    """Turn off gradients, and compilation if `is_eager`. Then undo all that was done to the model.

    That covers its modules' attributes, hooks and buffers, the objects that they hold, and the
    random generators. It covers a weight once a pass that writes to it has run inside the journal
    that is yielded. That pass is slower, so it should not be one that is timed.
    """
    tensors = [*model.parameters(), *model.buffers()]
    if any(nn.parameter.is_lazy(each) or each.is_meta for each in tensors):
        raise InvalidValueError(
            "the model cannot be run, since some of its tensors have no values yet; load it, or "
            "call it once if it has lazy layers"
        )
    before, generators = State(model), (random.getstate(), np.random.get_state())
    places = {each.device for each in tensors if each.device.type != "cpu"}
    kind = next((place.type for place in places), "cpu")
    copies = Copies(model)
    try:
        before.enter_a_copy(copies)
        with (
            undoing_writes() as journal,
            torch.random.fork_rng([place.index or 0 for place in places], device_type=kind),
            torch.no_grad(),
            _eagerly() if is_eager else contextlib.nullcontext(),
        ):
            yield journal.follow(copies.shared)
    finally:
        complete(before.enter)
        complete(copies.put_back)
        random.setstate(generators[0])
        np.random.set_state(generators[1])


def _eagerly() -> contextlib.AbstractContextManager[Any]:
    if torch_private.is_compiler_imported():
        return torch.compiler.set_stance("force_eager")
    return contextlib.nullcontext()
