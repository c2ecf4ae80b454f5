"""`read_weights`: every tensor of a file, a folder or a hub model, whatever its format."""

import contextlib
import functools
import os
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from torch import Tensor

from ..errors import InvalidTypeError, InvalidValueError, warn
from . import conventions, folders, hub, kinds
from .archive import Archive, blaming, some
from .readers.arrays import read_npy, read_npz
from .readers.pickles import read_pickle
from .readers.suitesparse import read_matlab
from .readers.tensors import read_safetensors
from .readers.texts import read_text

_WHOLE = {kinds.NPY: read_npy, kinds.TORCH: read_pickle, kinds.MATLAB: read_matlab}
_HELD_OPEN = {kinds.SAFETENSORS: read_safetensors, kinds.NPZ: read_npz}


def read_weights(path: str | os.PathLike[str]) -> Iterator[tuple[str, Tensor]]:
    """Yield (name, tensor) for each tensor in a file, a Hugging Face folder or a hub model.

    They are read one at a time, and no code in a file is run. Pruning masks are applied, compressed
    weights come back dense, and a sparse matrix comes as a sparse COO tensor.
    """
    with opened(path) as archive:
        for note in archive.skipped:
            warn(note)
        for name, item in archive.items.items():
            yield name, item.read()


def checked_path(path: Any) -> Path:
    if not isinstance(path, str | os.PathLike):
        raise InvalidTypeError(f"the path is a {type(path).__name__}; give a string or a Path")
    if not os.fspath(path) or "\0" in str(path):
        raise InvalidValueError(f"{os.fspath(path)!r} is not a path")
    return Path(os.path.expanduser(path))


@contextlib.contextmanager
def opened(
    path: str | os.PathLike[str],
    keeps_compact: bool = False,
) -> Iterator[Archive]:
    """Open any source. Errors name the file, whether they come now or when a tensor is read.

    With `keeps_compact`, a compact file's tensors come as they are stored, with no mask folded in.
    """
    given = place = checked_path(path)
    with contextlib.ExitStack() as stack:
        with blaming(given):
            if not place.exists() and not kinds.by_name(place.name) and hub.could_be_an_id(path):
                place = hub.download(place.as_posix())
            archive = _read(folders.entry_point(place) if place.is_dir() else place, stack)
            if place.is_dir():
                archive.config, archive.folder = folders.config(place), place
                archive.skipped += folders.rivals(place)
            elif archive.kind in ("checkpoint", "compact"):
                with contextlib.suppress(InvalidValueError):  # it may be anything's
                    archive.config, archive.folder = folders.config(place.parent), place.parent
                archive.config.pop("quantization_config", None)  # the tensors tell
                if folders.SHARD.fullmatch(place.name):
                    archive.skipped.append(
                        "This is one shard; name its folder for the whole model."
                    )
            if not (keeps_compact and archive.kind == "compact"):
                conventions.resolve(archive)
        yield _naming(archive, given)


@contextlib.contextmanager
def opened_together(files: list[str]) -> Iterator[Archive | None]:
    """A model's files, or None if they hold only ordinary tensors, which any loader takes."""
    paths = list(map(Path, files))
    if not all(path.suffix == ".safetensors" for path in paths):
        yield None
        return
    with contextlib.ExitStack() as stack:
        archive = _read(paths if len(paths) > 1 else paths[0], stack)
        if archive.kind != "compact" and not conventions.has_parts(archive):
            yield None
            return
        with blaming(paths[0]):
            conventions.resolve(archive)
        yield _naming(archive, paths[0])


def _read(source: Path | list[Path], stack: contextlib.ExitStack) -> Archive:
    if isinstance(source, list):
        return _joined(source, stack)
    with blaming(source):
        if source.name.lower().endswith(folders.INDEX):
            return _indexed(source, stack)
        if (kind := kinds.of_file(source)) in _HELD_OPEN:
            return _naming(_HELD_OPEN[kind](source, stack), source)
        return _naming(_WHOLE[kind](source) if kind in _WHOLE else read_text(source, kind), source)


def _indexed(index: Path, stack: contextlib.ExitStack) -> Archive:
    places = folders.weight_map(index)
    archive = _joined(folders.present(sorted(set(places.values()))), stack)
    if missing := [name for name in places if name not in archive.items]:
        raise InvalidValueError(f"it lists {some(missing)}, which its shards do not have")
    return archive


def _joined(shards: list[Path], stack: contextlib.ExitStack) -> Archive:
    whole = Archive()
    for shard in shards:
        part = _read(shard, stack)
        if twice := sorted(part.items.keys() & whole.items.keys()):
            raise InvalidValueError(f"{some(twice)} is in {shard.name!r} and in another shard too")
        whole.items |= part.items
        whole.buffers |= part.buffers
        whole.metadata |= part.metadata
        whole.ties |= part.ties
        whole.skipped += part.skipped
    return whole


def _naming(archive: Archive, path: Path) -> Archive:
    def read(unnamed: Callable[[], Any]) -> Any:
        with blaming(path):
            return unnamed()

    for items in (archive.items, archive.buffers):
        for name, item in items.items():
            ways = {way: getattr(item, way) for way in ("read", "matrix", "entries")}
            named: Any = {way: functools.partial(read, own) for way, own in ways.items() if own}
            items[name] = item._replace(**named)
    return archive
