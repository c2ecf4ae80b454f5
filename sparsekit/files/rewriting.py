"""Write any readable checkpoint in the compact format, or as plain safetensors."""

import os
from collections import defaultdict
from pathlib import Path
from typing import Any

from ..errors import InvalidValueError, UnsupportedError
from ..host.progress import progress
from ..weights.formats.quantized import unless_erasing
from . import roles, stacks
from .archive import Archive, Item, blaming, check_room, some
from .compact.file import Writer, write_safetensors
from .compact.scaled import Scaling
from .reading import opened

_FUSED = "their names do not tell which way these experts lie; use sparsekit.save_pretrained"


def rewrite(
    source: str, target: Path, expand: bool, overwrite: bool, quantize: str | None = None
) -> dict[str, Any]:
    """Write all of `source` to `target`, and return the facts. Its notes name anything left out."""
    if expand and quantize:
        raise InvalidValueError("plain safetensors has no place for scales; leave out --expand")
    _check_target(target, overwrite)
    with opened(source, keeps_compact=not expand) as archive:
        written = archive.items if expand else archive.items | archive.buffers
        size = sum(item.nbytes for name, item in written.items() if name not in archive.ties)
        if expand:
            _leave_buffers_out(archive, Path(source).expanduser(), target)
            with blaming(source):
                check_room(size)
            names = progress(list(written), "reading")
            tensors = {name: written[name].read().to_dense() for name in names}
        else:
            if quantize:
                written |= _to_round(archive, quantize)
            writer = _compressed(archive, written)
    _check_target(target, overwrite)  # that may have taken minutes
    if expand:
        write_safetensors(tensors, target, archive.metadata | {"format": "pt"})
    else:
        writer.write(target, archive.metadata)
    return {
        "path": str(target),
        "tensors": len(written),
        "nbytes": target.stat().st_size,
        "dense_nbytes": size,
        "notes": [*archive.skipped, *archive.notes],
    }


def _compressed(archive: Archive, items: dict[str, Item]) -> Writer:
    writer = Writer()
    for name in progress(list(items), "reading"):
        optional = name in archive.buffers
        if name in archive.ties:
            writer.tie(name, archive.ties[name], optional)
            continue
        parts = {stacks.part_name(name, i): part for i, part in enumerate(items[name].parts)}
        for key, item in (parts or {name: items[name]}).items():
            codes = item.matrix() if item.scaled and item.matrix else None
            writer.add(key, item.read(), optional, item.scaled, codes)
    return writer


def _to_round(archive: Archive, format: str) -> dict[str, Item]:
    """The linear layers' weights, marked to be rounded. The archive's notes say which they are."""
    linears, fused = roles.of_a_mixture(archive, roles.sort_out(archive)[0])
    marked: dict[str, Item] = {}
    unrounded = defaultdict(list, {_FUSED: fused} if fused else {})
    for linear in linears:
        item = archive.items[linear.key]
        if linear.refusal is not None or linear.stride:
            continue
        scaling = Scaling(format, linear.transposed)
        if item.scaled:
            marked[linear.key] = item
        elif why := _erasure(item, scaling):
            unrounded[why].append(linear.key)
        else:
            marked[linear.key] = item._replace(scaled=scaling, matrix=None)
    archive.notes += [
        f"Left in floats: {some(keys)}, since {why}." for why, keys in unrounded.items()
    ]
    if not marked and unrounded:
        return marked
    if not marked:
        raise InvalidValueError("no linear layer's weight was found to round; leave out --quantize")
    folded = dict.fromkeys(roles.without_numbers(name) for name in marked)
    archive.notes.append(
        f"Rounded to {format}, since their names suggest linear layers: {', '.join(folded)}. To "
        "choose the layers yourself, use sparsekit.convert and sparsekit.save."
    )
    if any(linear.is_tied_to_a_table for linear in linears):
        archive.notes.append(
            f"The output layer shares the embedding's floats; load with quantize={format!r} to "
            "round it."
        )
    return marked


def _erasure(item: Item, scaling: Scaling) -> str | None:
    matrix = scaling.matrix_of(item.smallest())
    try:
        return unless_erasing(matrix, scaling.format)[1]
    except (InvalidValueError, UnsupportedError):  # which the writer will raise, with its name
        return None


def _leave_buffers_out(archive: Archive, source: Path, target: Path) -> None:
    """Say that buffers outside the state_dict stay behind; refuse if that would destroy them."""
    if not archive.buffers:
        return
    what = f"buffers that are no part of the state_dict ({some(list(archive.buffers))})"
    if target.exists() and source.exists() and any(map(source.samefile, (target, target.parent))):
        raise InvalidValueError(
            f"{target} has {what}, which plain safetensors has no place for; name another file"
        )
    archive.skipped.append(f"Its {what} are left out, since load_state_dict would refuse them.")


def _check_target(target: Path, overwrite: bool) -> None:
    if target.is_dir() or not target.parent.is_dir() or target.suffix.lower() != ".safetensors":
        raise InvalidValueError(
            f"cannot write {target}; name a .safetensors file in a folder that exists"
        )
    if os.path.lexists(target) and not overwrite:
        raise InvalidValueError(f"{target} exists; name another file, or add --force")
