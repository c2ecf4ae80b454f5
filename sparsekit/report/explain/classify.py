"""Tell which of a checkpoint's tensors are layers' weights: by its model, or by their names."""

import importlib.util
from typing import Any, NamedTuple

from torch import nn

from ...errors import SparsekitError
from ...files import roles
from ...files.archive import Archive, first_line, some
from ...files.roles import Role
from ...files.stacks import Slicer
from ...integrations.transformers import skeleton
from ...integrations.transformers.renaming import renamed
from ...nn.convert import discovery, split_experts
from ...nn.convert.discovery import Site
from ...nn.layers import kinds, stock
from ...nn.layers.experts import ExpertLayers
from ...pruning.targets import output_layers
from .model import is_analysable, left_out_of

# Settings that would make transformers fetch code, or quantise: a checkpoint's tensors tell that.
_IGNORED = ("attn_implementation", "experts_implementation", "quantization_config", "auto_map")


class Sorted(NamedTuple):
    archive: Archive  # under the names that the roles use
    roles: list[Role]
    left_out: dict[str, int]  # the bytes of each kind of weight that has no role
    is_guessed: bool


def sort_out(archive: Archive) -> Sorted:
    if "model_type" in archive.config and importlib.util.find_spec("transformers"):
        try:
            return _by_the_model(archive)
        except SparsekitError as error:
            archive.notes.append(f"Its model was not built, since {first_line(error)}.")
    return Sorted(archive, *roles.sort_out(archive), is_guessed=len(archive.items) > 1)


def _by_the_model(archive: Archive) -> Sorted:
    from transformers.conversion_mapping import get_model_conversion_mapping

    model = skeleton.build(skeleton.named_class(archive.config), _config_of(archive))
    archive = renamed(archive, model, get_model_conversion_mapping(model))
    with split_experts.split(model):
        slicer = Slicer()
        for name, layers in model.named_modules():
            if isinstance(layers, ExpertLayers) and name in archive.items:
                parts = enumerate(slicer.parts_of(archive.items.pop(name)))
                archive.items |= {f"{name}.{i}.weight": item for i, item in parts}
        return _by_its_layers(archive, model)


def _config_of(archive: Archive) -> Any:
    library = skeleton.transformers()
    try:
        settings = library.PreTrainedConfig.get_config_dict(archive.folder)[0]
        own = {k: v for k, v in settings.items() if not any(word in k for word in _IGNORED)}
        return library.CONFIG_MAPPING[own["model_type"]].from_dict(own)
    except Exception as error:  # a constructor may raise anything
        raise SparsekitError(
            f"transformers cannot build its config ({first_line(error)})"
        ) from None


def _by_its_layers(archive: Archive, model: nn.Module) -> Sorted:
    found = discovery.find(model)
    keys = {site.name: _key_of(site, archive) for site in found}
    if missing := [name for name, key in keys.items() if key is None]:
        raise SparsekitError(f"the file has no weight of the right shape for {some(missing, 2)}")
    itemsizes = {name: item.dtype.itemsize for name, item in archive.items.items()}
    sizes = {
        t: itemsizes[n] for n, t in model.named_parameters(remove_duplicate=False) if n in itemsizes
    }
    left_out = left_out_of(model, lambda t: t.numel() * sizes.get(t, t.element_size()))
    outputs = output_layers(model)
    layers = [_role(site, keys[site.name] or "", site.name in outputs) for site in found]
    return Sorted(archive, layers, left_out, False)


def _key_of(site: Site, archive: Archive) -> str | None:
    """The name under which the file has a site's weight; empty if it is never analysed."""
    weight: nn.Parameter = stock.source(site.layer, "weight")
    if not is_analysable(site.layer) or stock.is_masked(site.layer):
        return ""
    names = [*(f"{name}.weight" for name in site.layers), site.tied_to]
    items = archive.items
    return next((n for n in names if n in items and items[n].shape == tuple(weight.shape)), None)


def _role(site: Site, key: str, is_output: bool) -> Role:
    is_head = site.tied_to is not None and site.refusal is None
    refusal = discovery.needed_dense(site.tied_to) if is_head else site.refusal
    use = kinds.use_of(site.layer)
    role = Role(key, site.name, len(site.layers), use.transposed, refusal, is_head, use.stride)
    return role._replace(share=site.share, is_output=is_output)
