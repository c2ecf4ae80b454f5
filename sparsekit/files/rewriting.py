"""Write any readable checkpoint in the compact format, or as plain safetensors."""

import os
from pathlib import Path
from typing import Any

from ..errors import InvalidValueError
from ..host.progress import progress
from .archive import Archive, blaming, check_room
from .compact import Writer, write_safetensors
from .reading import opened


def rewrite(source: str, target: Path, expand: bool, overwrite: bool) -> dict[str, Any]:
    _check_target(target, overwrite)
    with opened(source) as archive:
        size = sum(item.nbytes for name, item in archive.items.items() if name not in archive.ties)
        names = progress(list(archive.items), "reading")
        if expand:
            with blaming(source):
                check_room(size)
            tensors = {name: archive.items[name].read().to_dense() for name in names}
        else:
            writer = _compressed(archive, names)
    _check_target(target, overwrite)  # that may have taken minutes
    if expand:
        write_safetensors(tensors, target, {"format": "pt"})
    else:
        writer.write(target)
    return {
        "path": str(target),
        "tensors": len(archive.items),
        "nbytes": target.stat().st_size,
        "dense_nbytes": size,
        "notes": [*archive.skipped, *archive.notes],
    }


def _compressed(archive: Archive, names: Any) -> Writer:
    writer = Writer()
    for name in names:
        if name in archive.ties:
            writer.tie(name, archive.ties[name])
        else:
            writer.add(name, archive.items[name].read())
    return writer


def _check_target(target: Path, overwrite: bool) -> None:
    if target.is_dir() or not target.parent.is_dir() or target.suffix.lower() != ".safetensors":
        raise InvalidValueError(
            f"cannot write {target}; name a .safetensors file in a folder that exists"
        )
    if os.path.lexists(target) and not overwrite:
        raise InvalidValueError(f"{target} exists; name another file, or add --force")
