"""Run a model, and leave it as it was."""

import bisect
import contextlib
import copy
import math
import random
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from ...errors import InvalidValueError
from ...host import torch_private
from ...host.concurrency import complete
from ...weights.memory import extent, is_plain
from ..frozen import compiling
from ..layers import stock
from .journal import Journal
from .snapshot import LARGEST, TABLES, Snapshot


class State:
    """Each module's class and attributes. A model can be put back into it at any time."""

    def __init__(self, model: nn.Module) -> None:
        self._held = [(module, type(module), vars(module)) for module in model.modules()]

    def enter(self) -> None:
        for module, kind, attributes in self._held:
            object.__setattr__(module, "__dict__", attributes)
            object.__setattr__(module, "__class__", kind)

    def enter_a_copy(self) -> None:
        """Give each module attributes and tables of its own, which hold the same objects."""
        for module, kind, attributes in self._held:
            tables = {k: v for k, v in attributes.items() if isinstance(v, dict | set)}
            own = attributes | {name: copy.copy(tables[name]) for name in TABLES & tables.keys()}
            object.__setattr__(module, "__dict__", own)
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
    snapshot, journal = Snapshot(model), Journal()
    try:
        before.enter_a_copy()
        if is_eager:
            compiling.remove(model)
        with (
            contextlib.ExitStack() as undoing,
            torch.random.fork_rng([place.index or 0 for place in places], device_type=kind),
            torch.no_grad(),
            _eagerly() if is_eager else contextlib.nullcontext(),
        ):
            undoing.callback(complete, journal.undo)
            journal.follow(snapshot.tensors)
            for tensor in _apart_from_weights(model, snapshot.tensors):
                journal.save(tensor)
            yield journal
    finally:
        complete(before.enter)
        complete(snapshot.put_back)
        random.setstate(generators[0])
        np.random.set_state(generators[1])


def _apart_from_weights(model: nn.Module, tensors: list[Tensor]) -> Iterator[Tensor]:
    """The tensors to copy beforehand: all but weights, their views and masks, and huge ones."""
    weights = [each for each in model.parameters() if is_plain(each) and each.ndim > 1]
    spans = sorted((each.data_ptr(), each.data_ptr() + extent(each)) for each in weights)
    masked = [each for each in model.modules() if stock.pruning_hooks(each)]
    masks = {getattr(each, name, None) for each in masked for name in ("weight", "weight_mask")}
    for tensor in tensors:
        is_trained = isinstance(tensor, nn.Parameter) and tensor.requires_grad
        if is_plain(tensor) and not (is_trained or tensor in masks) and tensor.nbytes <= LARGEST:
            below = bisect.bisect(spans, (tensor.data_ptr(), math.inf))
            if below == 0 or spans[below - 1][1] <= tensor.data_ptr():
                yield tensor


def _eagerly() -> contextlib.AbstractContextManager[Any]:
    if torch_private.is_compiler_imported():
        return torch.compiler.set_stance("force_eager")
    return contextlib.nullcontext()
