"""What one forward pass on an example tells of a model's layers."""

import functools
import math
import threading
from collections import Counter, defaultdict
from dataclasses import dataclass, field
from typing import Any

from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from ...host import nested
from ..convert.discovery import Site
from ..layers import shards, stock
from ..tensor import functions, operators
from .batches import Batch, arguments_of, check_arguments
from .sandbox import sandbox

MOST_ROW_COUNTS = 4  # that a layer is planned for, out of all that it met

# These take a weight without reading its values, or run on it as it is packed.
_HARMLESS = {*operators.LINEAR, *functions.CONVOLUTIONS, Tensor.type_as, Tensor.to, Tensor.view_as}


@dataclass
class Usage:
    calls: Counter[int] = field(default_factory=Counter)  # by the number of rows
    is_read: bool = False  # by other code than the layer's own
    of_experts: Counter[int] | None = None  # for an expert: the calls of all those beside it

    @property
    def rows(self) -> tuple[int, ...]:
        """A few of the row counts, from the least to the greatest."""
        counts = sorted(self.of_experts or self.calls)
        if len(counts) <= MOST_ROW_COUNTS:
            return tuple(counts)
        step = (len(counts) - 1) / (MOST_ROW_COUNTS - 1)
        return tuple(counts[round(i * step)] for i in range(MOST_ROW_COUNTS))

    @property
    def usual_rows(self) -> int:
        """The mean count, which is the only one if they are all alike."""
        return round(sum(self.calls.elements()) / self.calls.total())

    @property
    def refusal(self) -> str | None:
        """Why the layer is better left as it is."""
        if not (self.calls or self.of_experts):
            reading = ", though its weight is read" if self.is_read else ""
            return f"it is never called on the example{reading}"
        if self.is_read:
            return "the model also reads its weight, which would be unpacked at every call"
        return None


def observe(model: nn.Module, found: list[Site], example: Batch) -> dict[str, Usage]:
    """Run the model once, leaving it as it was, and return each site's usage by its name."""
    args, kwargs = arguments_of("example", example)
    check_arguments(model, args)
    usages, watch = {site.name: Usage() for site in found}, _Watch()
    with sandbox(model) as journal:
        for site in found:
            if site.tied_to is None:  # an embedding's table is never packed
                watch.usages[id(stock.source(site.layer, "weight"))] = usages[site.name]
            for layer in site.modules:
                leave = functools.partial(watch.leave, usages[site.name], site.kind.dimensions)
                layer.register_forward_pre_hook(watch.enter, prepend=True)
                layer.register_forward_hook(leave, prepend=True)
        try:
            with journal, watch:
                model(*args, **kwargs)
        except Exception as error:
            error.add_note("sparsekit was running the model on `example`, and has changed nothing.")
            raise
    pooled: dict[nn.Module, Counter[int]] = defaultdict(Counter)
    for site in found:  # other inputs will be routed otherwise
        if site.experts is not None:
            pooled[site.experts].update(usages[site.name].calls)
            usages[site.name].of_experts = pooled[site.experts]
    return usages


class _Watch(TorchFunctionMode):
    """Counts the layers' calls on this thread, and notes what reads a weight between them."""

    def __init__(self) -> None:
        super().__init__()
        self.usages: dict[int, Usage] = {}  # by the id of each weight
        self._depth, self._thread = 0, threading.get_ident()

    def enter(self, *_: Any) -> None:
        self._depth += threading.get_ident() == self._thread

    def leave(self, usage: Usage, dimensions: int, _: nn.Module, __: Any, y: Any) -> None:
        self._depth -= threading.get_ident() == self._thread
        if not isinstance(y, Tensor):  # its class has a forward of its own
            usage.calls[1] += 1
        elif rows := _rows_of(shards.local(y), dimensions):
            usage.calls[rows] += 1

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **kwargs or {})
        if self._depth == 0 and func not in _HARMLESS and _has_values(func, result):
            for leaf in nested.leaves((args, kwargs)):
                if usage := self.usages.get(id(leaf)):
                    usage.is_read = True
        return result


def _has_values(func: Any, result: Any) -> bool:
    """Whether a function's result may depend on its arguments' values, as a shape does not."""
    name = getattr(func, "__name__", "")
    is_blank = name.startswith("new_") or name.endswith("_like")
    return not is_blank and any(isinstance(t, Tensor) for t in nested.leaves(result))


def _rows_of(y: Tensor, dimensions: int) -> int:
    """The rows, or the positions, that a layer's result has."""
    if y.is_nested:
        return y.numel() // max(y.size(-1), 1)
    sizes = list(y.shape)
    if len(sizes) >= dimensions - 1:
        del sizes[1 - dimensions]  # the features, or the channels
    return math.prod(sizes)
