"""Give a checkpoint's tensors the names and shapes that they have in the model.

transformers renames, splits and fuses tensors as it loads them. Its own rules are used here, but
each tensor is still read only when it is asked for.
"""

import copy
import dataclasses
import functools
from collections import defaultdict
from typing import Any

import torch
from torch import Tensor

from ...files.archive import Archive, Item

_Sources = list[tuple[str, str, Item]]  # each one's name, the pattern that it matched, and itself


def renamed(archive: Archive, model: Any, rules: list[Any]) -> Archive:
    """The archive under the model's names. A tensor that has no place there keeps its own."""
    from transformers import core_model_loading as loading

    places, prefix = model.state_dict(), model.base_model_prefix
    bare = {loading.rename_source_key(key, [], [], prefix, places)[0] for key in archive.items}
    if (
        archive.kind == "compact"
        and not archive.metadata
        and (bare <= {*places} or bare >= {*places})
    ):
        rules = []  # it was saved from such a model, and not made from a checkpoint
    renamings = [rule for rule in rules if isinstance(rule, loading.WeightRenaming)]
    converters = [rule for rule in rules if isinstance(rule, loading.WeightConverter)]

    names: dict[str, str] = {}
    joined: dict[str, _Sources] = defaultdict(list)
    for key in sorted(archive.items, key=loading.dot_natural_key):
        name, pattern = loading.rename_source_key(key, renamings, converters, prefix, places)
        if name not in places:
            name, pattern = loading.rename_source_key(key, [], [], prefix, places)
        if pattern is None:
            names[key] = name
        else:
            joined[name].append((key, pattern, archive.items[key]))

    items = {name: archive.items[key] for key, name in names.items()}
    for first, sources in joined.items():
        rule = next(each for each in converters if sources[0][1] in each.source_patterns)
        convert = functools.partial(_converted, rule, model, first, sources)
        for name, blank in convert(is_blank=True).items():
            read = functools.partial(_one_of, convert, name)
            scalings = {
                item.scaled if item.shape[-1] == blank.shape[-1] else None for *_, item in sources
            }
            scaled = scalings.pop()
            scaled = None if scalings or (scaled and scaled.is_transposed) else scaled
            items[name] = Item(tuple(blank.shape), blank.dtype, read, scaled=scaled)
    ties = {names[k]: names[v] for k, v in archive.ties.items() if k in names and v in names}
    return dataclasses.replace(archive, items=items, ties=ties)


def _converted(
    rule: Any, model: Any, first: str, sources: _Sources, is_blank: bool = False
) -> dict[str, Tensor]:
    """What a rule makes of some tensors. If `is_blank`, only their shapes are worked out."""
    rule = copy.deepcopy(rule)
    for key, pattern, item in sources:
        blank = torch.empty(item.shape, dtype=item.dtype, device="meta")
        rule.add_tensor(first, key, pattern, blank if is_blank else item.read().to_dense())
    made = rule.convert(first, model=model, config=model.config)
    return {name: each[0] if isinstance(each, list) else each for name, each in made.items()}


def _one_of(convert: Any, name: str) -> Tensor:
    return convert()[name].clone(memory_format=torch.contiguous_format)
