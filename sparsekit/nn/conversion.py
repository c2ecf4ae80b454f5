"""Whole models: `convert`, `restore` and `warm_up`."""

import warnings
from collections import Counter
from collections.abc import Iterable
from typing import Any, TypeVar

import torch
from torch import Tensor, nn
from torch.nn.utils import parametrize

from .. import dispatch
from ..errors import InvalidValueError, SparsekitWarning
from ..host import machine
from ..host.progress import progress
from ..options import checked_options
from ..packed import PackedWeight, planned_of
from ..planned import PlannedWeight
from . import aliases, discovery, stock, swap
from .discovery import Globs, Site
from .layers import SparseLayer, sparse_class
from .verdict import Request, Verdict, check_model, is_settled, judge, last_request
from .weight import SparseWeight

Model = TypeVar("Model", bound=nn.Module)


def convert(
    model: Model,
    *,
    include: Globs = None,
    exclude: Globs = None,
    rows: int | Iterable[int] | None = None,
    backend: str | None = None,
    memory_budget: float = 1.0,
    working_set: int | None = None,
    measure: bool = False,
    keep_pattern: bool = False,
) -> Model:
    """Make each linear layer that gains by it a SparseLinear, in place, one at a time.

    Pruning masks are folded in. `explain(model)` says why any layer was left. Use the result: a
    model that is itself a linear layer comes back replaced.

    Args:
        include: Globs for the names of the layers to convert, or of modules around them.
        exclude: Likewise, for those to leave.
        rows, backend, memory_budget, measure, keep_pattern: As for a SparseLinear.
        working_set: By default, the bytes of all the model's parameters.
    """
    check_model("convert", model)
    options = checked_options(rows, backend, memory_budget, working_set, measure)
    request = Request.checked(options, keep_pattern, include, exclude)
    found = discovery.find(model, request.include, request.exclude)
    tally, size = Tally(), discovery.dense_bytes(model.parameters())
    found.reverse()  # each is dropped in its turn, and the dense weight with it
    try:
        for _ in progress(range(len(found)), "converting"):
            model = _convert(model, found.pop(), request, size, tally)
            machine.release_freed_memory()
    finally:
        swap.finish(model)
    last_request[model] = request
    tally.warn()
    return model


class Tally:
    """What became of a model's layers, for one warning in place of many."""

    def __init__(self) -> None:
        self.converted = 0
        self.left: Counter[str] = Counter()
        self.over_budget: list[str] = []

    def leave(self, site: Site, why: str) -> None:
        self.converted += isinstance(site.layer, SparseLayer)
        self.left[why] += 1

    def weigh(self, site: Site, verdict: Verdict) -> bool:
        """Whether to convert it."""
        if verdict.selection.over_budget:
            self.over_budget.append(site.name)
        if verdict.refusal is None:
            self.converted += 1
        else:
            self.leave(site, verdict.refusal)
        return verdict.refusal is None

    def warn(self) -> None:
        if self.over_budget:
            _warn(
                f"no layout fits the memory budget for {len(self.over_budget)} of the layers, such "
                f"as {self.over_budget[0]!r}, so they hold the smallest. Raise the budget, or "
                "prune further."
            )
        if not self.converted:
            left = [f"left {count} because {why}" for why, count in self.left.most_common(3)]
            why = "; ".join(left) or "the model has no linear ones"
            _warn(f"no layer was converted: {why}. sparsekit.explain(model) has the details.")


def _convert(model: Any, site: Site, request: Request, working_set: int, tally: Tally) -> Any:
    options, use = request.for_layer(site.layer, working_set)
    if refusal := site.refusal_now:
        tally.leave(site, refusal)
    elif is_settled(site, options, use):
        _repack(site.layer.weight)
        tally.converted += 1
    else:
        verdict = judge(site, stock.current_parameter(site.layer, "weight"), options, use)
        if tally.weigh(site, verdict):
            return install(model, site, verdict.packed_parameter())
    return model


def _repack(weight: SparseWeight) -> None:
    """Unless it is lent out: what borrowed it may still write."""
    storage = weight.backing
    with storage.lock:
        if storage.packed is None and not storage.is_borrowed:
            storage.pack(owned=False)


def install(model: Any, site: Site, weight: SparseWeight) -> Any:
    """Give a site's layers the packed weight. All that can fail is done before any is changed."""
    biases = {layer: _folded_bias(layer) for layer in site.modules}
    old = stock.source(site.layer, "weight")
    if isinstance(old, SparseWeight) and not stock.is_masked(site.layer):
        old.refill(weight)  # an optimiser that holds it goes on working
        weight = old
    else:
        swap.inherit(weight, old)
        if (
            dispatch.is_plain(old)
            and old.is_cpu
            and old.is_contiguous()
            and aliases.is_foreign(old)
        ):
            machine.release_mapped_pages(old.data_ptr(), old.nbytes)
    for layer, bias in biases.items():
        kind = parametrize.type_before_parametrizations(layer)
        if not isinstance(layer, SparseLayer):
            kind = sparse_class(kind)
            if layer is model:
                model = layer = swap.successor(layer)
        layer.__class__ = kind
        swap.fold_masks(layer, {"weight": weight, "bias": bias})
        vars(layer).update(_options=weight.backing.options, _use=weight.use)
    return model


def _folded_bias(layer: nn.Module) -> Any:
    bias, source = stock.current_parameter(layer, "bias"), stock.source(layer, "bias")
    if bias is source:
        return bias
    with dispatch.unwatched():
        return swap.inherit(nn.Parameter(bias.detach().clone()), source)


def restore(model: Model) -> Model:
    """Put stock layers with equal weights back, in place. A bare layer comes back replaced."""
    check_model("restore", model)
    plain: dict[SparseWeight, Tensor] = {}
    if isinstance(model, SparseLayer):
        model = swap.successor(model)
    try:
        for module in model.modules():
            if isinstance(module, SparseLayer):
                _make_stock(module)
            for key, weight in module._parameters.items():
                if isinstance(weight, SparseWeight):
                    if weight not in plain:
                        with dispatch.unwatched():
                            plain[weight] = swap.inherit(nn.Parameter(weight.data), weight)
                    module._parameters[key] = plain[weight]
    finally:
        plain.clear()
        swap.finish(model)
    last_request.pop(model, None)
    return model


def _make_stock(layer: Any) -> None:
    kind = layer._stock
    if parametrize.is_parametrized(layer):  # torch has put a subclass with properties on top
        kind = type(f"Parametrized{kind.__name__}", (kind,), dict(vars(type(layer))))
    del layer._options, layer._use
    layer.__class__ = kind


def warm_up(model: nn.Module | PackedWeight) -> None:
    """Pack every weight and compile every kernel now, so that no request does."""
    if isinstance(model, PackedWeight):
        return _warm_up(planned_of(model))
    check_model("warm_up", model)
    layers = [(name, each) for name, each in model.named_modules() if isinstance(each, SparseLayer)]
    for name, layer in progress(layers, "warming up"):
        if stock.source(layer, "weight").is_meta:
            raise InvalidValueError(f"{name or 'the layer'} is on the meta device; load it first")
        _warm_up(layer._running()[0])


def _warm_up(packed: PlannedWeight) -> None:
    x = torch.zeros(1, packed.shape[1], dtype=packed.dtype, device=packed.device)
    with dispatch.unwatched(), torch._C._DisableAutocast():
        dispatch.apply(x, packed, None)  # a weight's first call loads all that any row count needs


def _warn(message: str) -> None:
    warnings.warn(message, SparsekitWarning, stacklevel=4)
