"""Weights that a checkpoint holds in several tensors, and those that cannot be used at all."""

import functools
import re
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..errors import InvalidValueError
from ..weights.matrix import FLOATS, dtype_name
from . import stacks
from .archive import Archive, Item, check_sides, some
from .compact import encodings
from .compact.file import KEY

_PARAMETRISED = re.compile(r"(.*?)parametrizations\.(\w+)\.original")
_OF_QUANTISING = re.compile(
    r"(^|\.)(qweight|qzeros|SCB|absmax|weight_(packed|scale|scale_inv|zero_point))$"
)
_OF_MASKS = (torch.bool, torch.uint8, torch.int8, torch.int16, torch.int32, torch.int64)
_UNQUANTISED = "use the model from before it was quantised"


def resolve(archive: Archive) -> None:
    """Join the weights that are stored in parts, and refuse those that cannot be used."""
    refuse_quantised_model(archive.config)
    if archive.kind == "compact":
        stacks.join(archive)
    parted = [name for name in archive.items if name.endswith((".compressed", ".bitmask"))]
    modules = dict.fromkeys(name.rpartition(".")[0] for name in parted)
    _replace(archive, [_join_bitmask(archive, module) for module in modules])
    if folded := fold_masks(archive):
        archive.notes.append(
            f"Pruning masks that were saved but not applied ({folded:,}) are applied here. Until "
            "sparsekit.convert or prune.remove folds them in, the model runs slower than unpruned."
        )
    if any(
        name.endswith(("weight.original", "weight.original0", "weight_orig", "weight_v"))
        for name in archive.items
    ):
        archive.notes.append(
            "Some weights are parametrised or normalised, and are left out. If torch.ao.pruning "
            "saved them, their masks are not in the file: call squash_mask() before saving."
        )
    if any(".lora_A." in name for name in archive.items):
        archive.notes.append("It has LoRA adapters, which fill a weight's zeros when merged.")
    _check(archive)


def fold_masks(archive: Archive) -> int:
    """Apply the pruning masks that were saved beside their weights, and count them."""
    masked = [joined for name in archive.items if (joined := _fold_mask(archive, name))]
    _replace(archive, masked)
    return len(masked)


def has_parts(archive: Archive) -> bool:
    """Whether any weight is stored in several tensors."""
    return any(name.endswith(".bitmask") or _fold_mask(archive, name) for name in archive.items)


def refuse_quantised_model(config: dict[str, Any]) -> None:
    settings = config.get("quantization_config")
    if not isinstance(settings, dict):
        return
    method = settings.get("quant_method")
    if settings.get("config_groups") or (method not in ("compressed-tensors", KEY) and settings):
        raise InvalidValueError(f"its weights are quantised (by {method!r}); {_UNQUANTISED}")


def _check(archive: Archive) -> None:
    """Refuse a file whose weights are of no use. An odd tensor among usable ones does no harm."""
    weights = {}
    for name, item in archive.items.items():
        if _OF_QUANTISING.search(name):
            raise _quantised(name, item)
        if 0 in item.shape:
            check_sides(item.shape, 0)
        if len(item.shape) > 1 and (name.endswith("weight") or len(archive.items) == 1):
            weights[name] = item
    odd = [name for name, item in weights.items() if _is_unusable(name, item)]
    if odd and 2 * len(odd) >= len(weights) and not holds_only_masks(archive):
        if weights[odd[0]].dtype.is_complex:
            raise InvalidValueError(
                f"{odd[0]!r} is complex; save its real and imaginary parts apart"
            )
        raise _quantised(odd[0], weights[odd[0]])
    if odd and 2 * len(odd) < len(weights):
        archive.notes.append(f"Weights that are not real floats cannot gain: {some(odd)}.")


def _is_unusable(name: str, item: Item) -> bool:
    """A lone matrix may be of integers, as a graph's is, unless they are bytes."""
    could_be_codes = name.endswith("weight") or item.dtype.itemsize == 1
    return item.dtype not in (*FLOATS, torch.bool) and (could_be_codes or item.dtype.is_complex)


def _quantised(name: str, item: Item) -> InvalidValueError:
    return InvalidValueError(
        f"its weights are quantised ({name!r} is {dtype_name(item.dtype)}); {_UNQUANTISED}"
    )


def holds_only_masks(archive: Archive) -> bool:
    """Whether all its matrices are zeros and ones, and either named as masks or not floats."""
    matrices = {name: item for name, item in archive.items.items() if len(item.shape) > 1}

    def is_mask(name: str, item: Item) -> bool:
        if item.dtype not in _OF_MASKS and not (item.dtype in FLOATS and name.endswith("mask")):
            return False
        tensor = item.smallest()
        values = tensor.values() if tensor.is_sparse else tensor
        return bool(((values == 0) | (values == 1)).all())

    return bool(matrices) and all(is_mask(name, item) for name, item in matrices.items())


def as_patterns(archive: Archive) -> Archive:
    """A file of masks as float32 weights of zeros and ones. Any other file is left as it is."""
    if archive.kind == "pattern" or not holds_only_masks(archive):
        return archive
    items = {
        re.sub(r"(weight[._])?mask$", "weight", name): Item(
            item.shape, torch.float32, functools.partial(_as_floats, item)
        )
        for name, item in archive.items.items()
    }
    note = "The file holds masks and no weights, so this is for float32 weights with those zeros."
    kind = "pattern" if archive.kind == "matrix" else "masks"
    return Archive(items, notes=[*archive.notes, note], skipped=archive.skipped, kind=kind)


def _as_floats(item: Item) -> Tensor:
    return item.smallest().float()


class _Joined(NamedTuple):
    """One weight, and the names of the tensors that it is made from."""

    name: str
    item: Item
    parts: list[str]


def _replace(archive: Archive, weights: list[_Joined]) -> None:
    """Put each weight where its first part is, and take all its parts out."""
    for name, _, parts in weights:
        if name in archive.items:
            raise InvalidValueError(
                f"it has both {name!r} and {parts[0]!r}, and only one can be meant"
            )
    in_place_of = {each.parts[0]: (each.name, each.item) for each in weights}
    gone = {part for each in weights for part in each.parts}
    archive.items = dict(
        in_place_of.get(name, (name, item))
        for name, item in archive.items.items()
        if name in in_place_of or name not in gone
    )
    archive.ties = {k: v for k, v in archive.ties.items() if not {k, v} & gone}


def _fold_mask(archive: Archive, original: str) -> _Joined | None:
    """Apply a mask that `torch.nn.utils.prune` or `torch.ao.pruning` saved, if there is one."""
    if found := _PARAMETRISED.fullmatch(original):
        name, mask = found[1] + found[2], f"{original.removesuffix('original')}0.mask"
    else:
        name = original.removesuffix("_orig")
        mask = f"{name}_mask"
    if name == original or mask not in archive.items:
        return None
    values, kept = archive.items[original], archive.items[mask]
    if values.shape != kept.shape:
        raise InvalidValueError(f"{original!r} is {values.shape}, and its mask {kept.shape}")
    item = Item(values.shape, values.dtype, lambda: _masked(values.read(), kept), values.scaled)
    if values.entries:
        item = item._replace(entries=lambda: _masked(values.smallest(), kept))
    return _Joined(name, item, [original, mask])


def _masked(values: Tensor, mask: Item) -> Tensor:
    kept = mask.smallest().to(values.dtype)
    return (values * kept).coalesce() if values.is_sparse else values.mul_(kept.to_dense())


def _join_bitmask(archive: Archive, module: str) -> _Joined:
    """Join the parts of a weight in compressed-tensors' sparse-bitmask or sparse-24-bitmask."""
    if module.endswith(".weight"):
        raise InvalidValueError(
            "it is from compressed-tensors 0.8.1 or earlier, whose layout is not read; have that "
            "release save the model uncompressed"
        )
    names = [f"{module}.{part}" for part in ("compressed", "bitmask", "shape")]
    if missing := [name for name in names if name not in archive.items]:
        raise InvalidValueError(f"it lacks {missing[0]!r}, a part of a compressed weight")
    values, mask, size = (archive.items[name] for name in names)
    if size.dtype is not torch.int64 or size.shape not in [(2,), (2, 1)]:
        raise InvalidValueError(f"{names[2]!r} is not the shape of a matrix")
    n_out, n_in = size.read().flatten().tolist()
    if mask.shape != (n_out, (n_in + 7) // 8) or n_in < 0:
        raise InvalidValueError(f"{names[1]!r} is {mask.shape}, for a {n_out} x {n_in} weight")
    if offsets := archive.items.get(f"{module}.row_offsets"):
        names.append(f"{module}.row_offsets")
    read = functools.partial(_expanded, module, values, mask, offsets, (n_out, n_in))
    return _Joined(f"{module}.weight", Item((n_out, n_in), values.dtype, read), names)


def _expanded(
    module: str, values: Item, mask: Item, offsets: Item | None, shape: tuple[int, int]
) -> Tensor:
    bits = mask.read()
    try:
        weight = encodings.from_bitmask(bits, values.read().flatten(), shape)
        counts = encodings.row_counts(bits)
        if offsets and offsets.read().tolist() != (counts.cumsum() - counts).tolist():
            raise InvalidValueError("its row offsets do not match its mask")
        if len(values.shape) == 2 and (counts != values.shape[1]).any():
            raise InvalidValueError("its mask does not mark as many values as each row has")
    except InvalidValueError as error:
        raise InvalidValueError(f"the weight of {module!r} is damaged: {error}") from None
    return weight
