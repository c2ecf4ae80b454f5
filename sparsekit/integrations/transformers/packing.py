"""Pack each layer's weight as transformers hands it over, so that the model is never all dense."""

import functools
from collections import defaultdict
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from ...files.archive import Item
from ...files.compact.scaled import Scaling
from ...files.stacks import Slicer
from ...host import pages
from ...host.modes import unwatched
from ...nn.convert import discovery, load_layer, split_experts, swap
from ...nn.convert.discovery import Site
from ...nn.convert.request import Request, last_request
from ...nn.convert.run import convert_site
from ...nn.convert.summary import Summary
from ...nn.layers import attention
from ...nn.layers.encoders import without_nesting
from ...nn.tensor.trainable import let_train
from ...nn.tensor.weight import SparseWeight
from ...options import Options
from ...weights.memory import is_plain
from . import handing_over
from .quantizer import Asked


class Packing:
    """Made for a model on the meta device. To transformers, it is an operation on tensors."""

    def __init__(self, model: Any, asked: Asked, device_map: Any) -> None:
        self._model, self._asked, self._request = model, asked, asked.request or Request()
        self._summary, self._size = Summary(), discovery.dense_bytes(model.parameters())
        self._items: dict[str, Item] = {}  # by the model's names, if we read the files ourselves
        self._done: dict[str, Tensor | None] = {}  # by site: its weight, if that is to be put in
        self._scalings: dict[str, Scaling] = {}  # by site, for those that are stored as codes
        self._releaser = pages.Releaser()
        # By the name of their weight, which experts share.
        self._sites: dict[str, list[Site]] = defaultdict(list)
        with split_experts.split(model):
            found = discovery.find(model, self._request.include, self._request.exclude)
        devices = set(device_map.values()) if isinstance(device_map, dict) else set()
        is_spread = len(devices) > 1 or "disk" in devices  # accelerate needs the weights dense
        for site in [] if is_spread else found:
            stack = site.name.rpartition(".")[0]
            self._sites[f"{site.name}.weight" if site.experts is None else stack].append(site)

    def reads(self, files: list[str] | None, rules: Any, dtype: torch.dtype) -> bool:
        """Take over reading the files, if transformers cannot."""
        found = handing_over.stand_in(files, self._model, rules, self.takes, dtype)
        self._items, self._close = found
        for name, sites in self._sites.items():
            stored = zip(sites, self._items_of(name), strict=True)
            self._scalings |= {s.name: item.scaled for s, item in stored if item and item.scaled}
        return bool(self._items)

    def takes(self, name: str) -> bool:
        """Whether `convert` is to get this tensor. Tied ones wait until they have been tied."""
        tied = self._model.all_tied_weights_keys
        is_free = name in self._sites and name not in tied and name not in tied.values()
        return is_free and is_plain(self._model.get_parameter(name))

    def convert(self, tensors: dict[str, Any], **_: Any) -> dict[str, Tensor]:
        try:
            found = {name: t[0] if isinstance(t, list) else t for name, t in tensors.items()}
            with unwatched():
                return {n: self._packed(n, t) if self.takes(n) else t for n, t in found.items()}
        except Exception as error:
            self._asked.error = self._asked.error or error
            raise

    def _packed(self, name: str, given: Tensor) -> Tensor:
        """What stands for a weight until `finish`. If we read it, `given` has no values."""
        sites, place = self._sites[name], self._model.get_parameter(name)
        if given.shape != place.shape:
            del self._sites[name]  # so that transformers says so
            return given
        dtype = max(given.dtype, place.dtype, key=lambda each: each.itemsize)
        is_stack = sites[0].experts is not None
        parts = zip(sites, given if is_stack else [given], self._items_of(name), strict=True)
        weights = [self._weight(site, part, item, dtype) for site, part, item in parts]
        has_packed = any(isinstance(each, SparseWeight) for each in weights)
        self._done |= {
            s.name: w if has_packed else None for s, w in zip(sites, weights, strict=True)
        }
        self._releaser.count(given.nbytes)
        if not is_stack:
            return weights[0]
        if has_packed:
            return handing_over.blank(given.shape, dtype)
        return torch.stack(weights) if name in self._items else given.to(dtype)

    def _weight(self, site: Site, given: Tensor, item: Item | None, dtype: torch.dtype) -> Tensor:
        """One layer's weight: packed if it gains by that, and else mapped if it can be."""

        @functools.cache
        def values() -> Tensor:
            return ((item.map or item.read)().to_dense() if item else given).to(given.device, dtype)

        stored, options = item if item and item.dtype is dtype else None, self._options(site)
        plan = load_layer.plan_stored(site, options, stored, values, given.device, self._summary)
        if plan is None:
            return values()
        let_train(weight := plan.pack(site, self._summary.warned), True)
        return weight

    def _items_of(self, name: str) -> Sequence[Item | None]:
        """What the files have for each site of a weight."""
        item, sites = self._items.get(name), self._sites[name]
        is_stack = item and sites[0].experts is not None and item.shape[:1] == (len(sites),)
        return Slicer().parts_of(item) if item and is_stack else [item] * len(sites)

    def _options(self, site: Site) -> Options:
        return self._request.for_site(site, self._size, self._scalings.get(site.name))

    def finish(self) -> None:
        """Put the packed weights in, and convert those that had to wait."""
        model, request = self._model, self._request
        self._close()
        with split_experts.split(model), without_nesting(model):
            for site in discovery.find(model, request.include, request.exclude, is_quiet=True):
                if site.name not in self._done:
                    convert_site(model, site, request, self._options(site), self._summary)
                elif isinstance(weight := self._done[site.name], SparseWeight):
                    swap.install(model, site, weight)
                elif weight is not None:
                    site.layer.weight = nn.Parameter(weight.clone())
        if self._items:  # none was applied, so `save_pretrained` must take the model's usual ones
            vars(model).pop("_weight_conversions", None)
        pages.release_freed_memory()
        attention.install(model)
        last_request[model] = request
        self._asked.summary = self._summary
        if self._asked.request is None:
            self._summary.warn()
