"""Which of a model's weights are pruned, and how each is read and written."""

import fnmatch
from collections import Counter
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from ..errors import InvalidValueError
from ..files.roles import without_numbers
from ..nn.convert import discovery
from ..nn.frozen import read_only
from ..nn.layers import kinds, shards, stock
from ..nn.tensor.trainable import is_frozen
from ..nn.tensor.weight import SparseWeight
from ..weights.filters import Filter, flattened
from ..weights.matrix import FLOATS
from ..weights.memory import is_plain
from ..weights.numerics import summed
from .patterns import TWO_OF_FOUR, Sparsity

_Globs = tuple[str, ...] | None


@dataclass(frozen=True)
class Target:
    name: str
    layer: Any
    has_inputs: bool  # it multiplies rows by its matrix, so data can tell which weights matter

    @property
    def weight(self) -> Tensor:
        return stock.source(self.layer, "weight")

    @property
    def is_transposed(self) -> bool:
        return kinds.is_layer(self.layer) and kinds.kind_of(self.layer).is_transposed

    @property
    def width(self) -> int:
        return self.weight.shape[0] if self.is_transposed else self.weight.shape[1:].numel()

    def read(self) -> Tensor:
        """A copy of the weight as (out, in), with any mask applied, in 32 bits or more."""
        values = stock.current_parameter(self.layer, "weight").detach()
        values = values.to(summed(values.dtype), copy=True)
        if not values.sum().isfinite() and not values.isfinite().all():
            raise InvalidValueError(f"{self.name or 'the layer'}: its weight holds NaN or Inf")
        if values.ndim > 2:
            return flattened(values)
        return values.T.contiguous() if self.is_transposed else values

    def refresh(self) -> None:
        """Bring up to date the `weight` that a pruning hook otherwise sets only at a call."""
        if stock.has_masked_weight(self.layer) and "weight" in vars(self.layer):
            self.layer.weight = stock.current_parameter(self.layer, "weight")

    def write(self, matrix: Tensor) -> None:
        weight = self.weight
        if weight.ndim > 2:
            matrix = Filter(tuple(weight.shape[2:]), ()).as_weight(matrix)
        limits = torch.finfo(weight.dtype)
        with torch.inference_mode(weight.is_inference()), torch.no_grad():
            weight.copy_((matrix.T if self.is_transposed else matrix).clamp(limits.min, limits.max))


def find(
    model: nn.Module, sparsity: Sparsity, include: _Globs, exclude: _Globs
) -> tuple[list[Target], dict[str, str]]:
    """The weights to prune, and by name, why some that were wanted cannot be."""
    modules = dict(model.named_modules())
    layers = {name: each for name, each in modules.items() if kinds.is_layer(each)}
    tables = {name: each for name, each in modules.items() if discovery.is_table(each)}
    discovery.warn_of_idle_globs([*(include or ()), *(exclude or ())], [*layers, *tables])
    delicate = _tied(model, layers) | output_layers(model) | set(tables)
    delicate |= {name for name, layer in layers.items() if kinds.missing_kernel(layer)}
    delicate |= {name for name in layers if discovery.is_adapter(name, modules)}

    targets: dict[int, Target] = {}
    refusals = {}
    for name, layer in (layers | tables).items():
        is_named = any(fnmatch.fnmatchcase(name, glob) for glob in include or ())
        if any(discovery.by_choice([name], include, exclude)) or (
            name in delicate and not is_named
        ):
            continue
        target = Target(name, layer, name in layers and not kinds.missing_kernel(layer))
        if refusal := _refusal(target, sparsity):
            refusals[name] = refusal
        else:
            targets.setdefault(id(target.weight), target)
    return list(targets.values()), refusals


def others(model: nn.Module, include: _Globs, exclude: _Globs) -> dict[str, int]:
    """The sizes of the wanted weights that are no layer's, such as a recurrent cell's."""
    modules = [each for each in model.modules() if kinds.is_layer(each) or discovery.is_table(each)]
    known = {id(each) for module in modules for each in module.parameters()}
    return {
        name: each.numel()
        for name, each in model.named_parameters()
        if id(each) not in known
        and not nn.parameter.is_lazy(each)
        and each.ndim > 1
        and not any(discovery.by_choice([name], include, exclude))
    }


def _refusal(target: Target, sparsity: Sparsity) -> str | None:
    weight = target.weight
    if nn.parameter.is_lazy(weight) or weight.is_meta:
        raise InvalidValueError(
            f"{target.name or 'the layer'} has no values yet; load the model, or call it once"
        )
    if is_frozen(weight):
        raise read_only.refusal()
    if shards.is_sharded(weight):
        return "it is sharded; prune the model first"
    is_usual = isinstance(weight, SparseWeight) or is_plain(weight)
    if not (is_usual and weight.dtype in FLOATS and weight.ndim > 1 and weight.numel()):
        return "its weight is not a dense tensor of floats"
    if not stock.is_only_masked(target.layer):
        return "its weight is worked out from other parameters; remove the parametrisation first"
    if sparsity == TWO_OF_FOUR and target.width % 4:
        return "2:4 needs a number of inputs that is a multiple of 4"
    return None


def _tied(model: nn.Module, layers: dict[str, nn.Module]) -> set[str]:
    """The layers whose weight another module has too."""
    holders = Counter(id(t) for module in model.modules() for t in module.parameters(recurse=False))
    return {n for n, layer in layers.items() if holders[id(stock.source(layer, "weight"))] > 1}


def named_heads(model: Any) -> list[nn.Module]:
    """The layer that gives a Hugging Face model's logits for its words, if it has one."""
    head = model.get_output_embeddings() if hasattr(model, "get_output_embeddings") else None
    return [head] if isinstance(head, nn.Module) else []


def output_layers(model: nn.Module) -> set[str]:
    """The head that a Hugging Face model names, and the last layer unless it is part of a block."""
    layers = {name: each for name, each in model.named_modules() if kinds.is_layer(each)}
    heads = named_heads(model)
    found = {name for name, layer in layers.items() if layer in heads}
    if len(layers) > 1 and not heads:
        last = list(layers)[-1]
        after_a_number = without_numbers(last).partition("*")[2]
        if not after_a_number.strip("*."):
            found.add(last)
    return found
