"""An embedding that reads the codes of the frozen int8 output layer that it was tied to."""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor, nn

from ...host import pages, torch_private
from ...host.modes import is_watched, unwatched
from ...options import AS_USUAL
from ...weights.memory import is_plain
from ..compile import operators
from ..frozen.flat import Flat
from ..tensor.trainable import is_frozen, is_quantized
from .mixins import LinearLayer, SparseLayer

# Rounding's error over a row's size, as a root mean square over the rows. SmolLM2-360M has 0.021,
# which adds 0.0003 to its KL divergence. Coarser tables have not been tried.
LARGEST_ERROR = 0.025
AT_ONCE = 1 << 20  # values that are compared


class FrozenEmbedding(SparseLayer, nn.Embedding):
    """Pickles name this class."""

    _stock = nn.Embedding

    def forward(self, input: Tensor) -> Tensor:
        if torch.compiler.is_compiling():
            is_ours = not torch_private.is_exporting()
        else:
            is_ours = is_plain(input) and not is_watched()
        if not is_ours or self._flat_data is None or self.max_norm is not None:
            return nn.Embedding.forward(self, input)
        return operators.frozen_rows(input, Flat(self._flat_data, *self._flat_facts))

    def _set_options(self, options: Any) -> None:
        self._options = options

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        self._check_weight()

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Any:
        self._apply_to_frozen(fn, "weight")
        self._apply_to_others(fn, recurse, ["weight"])
        self._check_weight()
        return self

    def _check_weight(self) -> None:
        """Go back to floats if the weight's new layout, as on a GPU, cannot give single rows."""
        if not _has_lookup(self.weight):
            _make_stock([self])


def share(model: nn.Module, is_wanted: Callable[[str], bool]) -> None:
    """Give each table the weight of a frozen int8 layer that holds its rounded values."""
    holders: dict[Tensor, dict[str, Any]] = {}
    for name, module in model.named_modules(remove_duplicate=False):
        for each in module.parameters(recurse=False):
            holders.setdefault(each, {})[name] = module
    heads = {e.weight: e for e in model.modules() if isinstance(e, LinearLayer) and e._flat_facts}
    for table, modules in holders.items():
        if not all(is_wanted(name) and _is_usual(each) for name, each in modules.items()):
            continue
        for weight, head in heads.items():
            if weight is not table and _has_lookup(weight) and _stands_for(weight, table):
                for module in modules.values():
                    vars(module).update(_options=head._options, _use=AS_USUAL)
                    module._parameters = {"weight": weight}
                    module.__class__ = FrozenEmbedding
                    module._follow_weight()
                break
    del holders
    pages.release_freed_memory()


def remove(model: nn.Module) -> None:
    """Give the tables floats of their own, with the rounded values."""
    tables = [each for each in model.modules() if isinstance(each, FrozenEmbedding)]
    for weight in {each.weight for each in tables}:
        _make_stock([each for each in tables if each.weight is weight])


@contextlib.contextmanager
def apart(model: nn.Module) -> Iterator[None]:
    """Give the tables floats for a while, and then share each that still can be."""
    named = model.named_modules(remove_duplicate=False)
    names = {name for name, each in named if isinstance(each, FrozenEmbedding)}
    remove(model)
    try:
        yield
    finally:
        if names:
            share(model, names.__contains__)


def _make_stock(modules: list[Any]) -> None:
    weight = modules[0].weight
    if is_frozen(weight):
        for module in modules:
            weight.backing.followers.pop(module, None)
        with unwatched():
            weight = nn.Parameter(weight.backing.surrender(), requires_grad=False)
    for module in modules:
        module._parameters = {"weight": weight}
        module._follow_weight()
        module.__class__ = nn.Embedding
        del module._options, module._use


def _is_usual(module: nn.Module) -> bool:
    if type(module) not in (nn.Embedding, FrozenEmbedding) or "forward" in vars(module):
        return False
    return module.max_norm is None and list(module._parameters) == ["weight"]


def _has_lookup(weight: Any) -> bool:
    if not (is_frozen(weight) and is_quantized(weight)) or weight.use.transposed:
        return False
    return weight.backing.planned.lookup is not None


def _stands_for(weight: Any, table: Any) -> bool:
    """Whether a quantised weight is the table rounded, and near enough to it."""
    if (table.shape, table.dtype, table.device) != (weight.shape, weight.dtype, weight.device):
        return False
    squares = 0.0
    with unwatched():
        values = table.backing.read() if is_frozen(table) else table
        for indices in torch.arange(len(table), device="cpu").split(AT_ONCE // table.shape[1] + 1):
            own, rounded = values[indices].float(), weight.backing.planned.lookup(indices).float()
            errors = (own - rounded).abs()
            if (errors.amax(1) > rounded.abs().amax(1) / 100).any():  # over a whole step
                return False
            squares += float((errors.square().sum(1) / own.square().sum(1)).nansum())
    return squares <= len(table) * LARGEST_ERROR**2
