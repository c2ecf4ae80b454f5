"""`from_pretrained`: build a Hugging Face model, and convert it as its weights are read."""

import contextlib
import os
import re
import warnings
from collections.abc import Iterator
from typing import Any, Unpack

import torch
from torch import Tensor

from ..errors import InvalidTypeError, InvalidValueError, SparsekitWarning
from ..files.archive import Archive, Item, blaming, first_line, some
from ..files.compact import Entry
from ..files.reading import opened
from ..nn import checkpoint
from ..nn.batches import Batch
from ..nn.conversion import convert
from ..nn.discovery import Globs
from ..nn.verdict import Request
from ..options import LayerArguments, takes_options
from ..weights.matrix import Matrix
from . import skeleton
from .renaming import renamed

_IS_SET = "_is_hf_initialized"  # on a tensor, it keeps transformers from initialising it


@takes_options
def from_pretrained(
    folder_or_hub_id: str | os.PathLike[str],
    cls: Any = None,
    *,
    include: Globs = None,
    exclude: Globs = None,
    example: Batch | None = None,
    **options: Unpack[LayerArguments],
) -> Any:
    """Load a transformers model, converted and in eval mode. Only one weight is dense at a time.

    It takes what `save_pretrained` wrote, an ordinary checkpoint, or a sparse one from
    compressed-tensors. No code in the folder is run.

    Args:
        cls: The model's class, or an Auto class. By default the one that config.json names.
    """
    request = Request.checked(options, include, exclude)
    with _opened(folder_or_hub_id, cls) as (model, tensors):
        tally = checkpoint.fill(model, tensors, request)[1]
    if example is not None:
        return convert(model, include=include, exclude=exclude, example=example, **options)
    tally.warn()
    return model


def dense_model(folder_or_hub_id: str, dtype: torch.dtype | None) -> Any:
    """The model with no layer converted."""
    with _opened(folder_or_hub_id, None, dtype) as (model, tensors):
        checkpoint.fill(model, tensors, Request(include=()))
    return model


@contextlib.contextmanager
def _opened(source: Any, cls: Any, dtype: torch.dtype | None = None) -> Iterator[tuple[Any, Any]]:
    """The model on the meta device, and the tensors to fill it with."""
    library = skeleton.transformers()
    if not (cls is None or hasattr(cls, "from_config") or hasattr(cls, "_from_config")):
        raise InvalidTypeError(f"cls is {cls!r}; give a class of transformers' models")

    def check(config: dict[str, Any]) -> None:
        if not config:
            raise InvalidValueError(
                "it has no config.json; for any other model, use sparsekit.load"
            )
        skeleton.config_class(config, cls)

    with opened(source, check_config=check) as stored, blaming(source):
        check(stored.config)
        floats = (item.dtype for item in stored.items.values() if item.dtype.is_floating_point)
        named = stored.config.get("dtype") or stored.config.get("torch_dtype")
        model = skeleton.build(stored.config | {"dtype": dtype or named or next(floats, None)}, cls)
        archive = renamed(stored, model)
        is_cast = dtype is not None or archive.kind != "compact"
        yield model, _Tensors(archive, model, is_cast, has_own_class=cls is None)
        model.config.name_or_path = model.name_or_path = os.fspath(source)
        settings = archive.folder and archive.folder / "generation_config.json"
        if settings and settings.is_file() and model.can_generate():
            try:
                model.generation_config = library.GenerationConfig.from_pretrained(archive.folder)
            except (OSError, TypeError, ValueError) as error:
                cause = first_line(error)
                raise InvalidValueError(f"its {settings.name} is unusable ({cause})") from None
        model.eval()


class _Tensors:
    """An archive's tensors for one model, in the form that `checkpoint.fill` takes."""

    def __init__(self, archive: Archive, model: Any, is_cast: bool, has_own_class: bool) -> None:
        places = model.state_dict(keep_vars=True)
        buffers = dict(model.named_buffers(remove_duplicate=False))
        found = {name: item for name, item in archive.items.items() if name in places}
        found |= {name: item for name, item in archive.buffers.items() if name in buffers}
        _warn_of_unused(archive, model, {*places, *buffers}, has_own_class)
        self._items = found | _initialised(model, buffers | places, found, set(places))
        self.entries: dict[str, Entry] = {}
        # Entries with one checksum are one tensor. Only a head may part from what it is tied to.
        head = model.get_output_embeddings()
        for name, item in self._items.items():
            place = places.get(name)
            is_head = model.get_submodule(name.rpartition(".")[0]) is head and len(item.shape) == 2
            is_apart = place is None or (is_head and name not in archive.ties)
            checksum = hash(name) if is_apart else id(place)
            is_float = place is not None and item.dtype.is_floating_point
            dtype = _dtype_in(model, name, place.dtype) if is_cast and is_float else item.dtype
            self.entries[name] = Entry(
                name, "", item.shape, dtype, checksum, False, place is None, item.scaled
            )

    def read(self, name: str) -> Tensor:
        return self._items[name].read().to(self.entries[name].dtype)

    def matrix(self, name: str) -> Matrix | None:
        item = self._items[name]
        return item.matrix() if item.matrix and item.dtype is self.entries[name].dtype else None

    def mapped(self, name: str) -> Tensor | None:
        item = self._items[name]
        return item.map() if item.map and item.dtype is self.entries[name].dtype else None


def _dtype_in(model: Any, name: str, usual: torch.dtype) -> torch.dtype:
    """A tensor's dtype in the model. Some models keep what could overflow in float32."""
    kept = [*(model._keep_in_fp32_modules_strict or ())]
    if usual is torch.float16:
        kept += model._keep_in_fp32_modules or ()
    return torch.float32 if usual.itemsize == 2 and _matches(name, kept) else usual


def _initialised(
    model: Any, tensors: dict[str, Tensor], found: dict[str, Item], stated: set[str]
) -> dict[str, Item]:
    """Have transformers work out the tensors that no checkpoint is expected to hold."""
    filled = {tensors[name] for name in found}
    optional = [r"num_batches_tracked$", *(model._keys_to_ignore_on_load_missing or ())]
    wanted = [
        name
        for name, tensor in tensors.items()
        if tensor not in filled and (name not in stated or _matches(name, optional))
    ]
    if not wanted:
        return {}
    for tensor in tensors.values():
        setattr(tensor, _IS_SET, True)
    made = {}
    for name in wanted:
        owner, _, own = name.rpartition(".")
        blank = torch.zeros_like(tensors[name], device="cpu")
        is_parameter = isinstance(tensors[name], torch.nn.Parameter)
        made[name] = torch.nn.Parameter(blank) if is_parameter else blank
        setattr(model.get_submodule(owner), own, made[name])
    for module in model.modules():
        vars(module).pop(_IS_SET, None)
    with torch.random.fork_rng([]):
        model.initialize_weights()
    return {n: Item(tuple(t.shape), t.dtype, t.detach) for n, t in made.items() if n in stated}


def _warn_of_unused(archive: Archive, model: Any, places: set[str], has_own_class: bool) -> None:
    """Another class may well lack the checkpoint's head, so only its body must then be used."""
    ignored = [r"rotary_emb\.inv_freq$", r"position_ids$"]
    ignored += model._keys_to_ignore_on_load_unexpected or ()
    unused = [name for name in archive.items if name not in places and not _matches(name, ignored)]
    if not has_own_class:
        unused = [name for name in unused if name.startswith(f"{model.base_model_prefix}.")]
    notes = [f"the model has no place for {some(unused)} of its checkpoint."] if unused else []
    for note in [*archive.skipped, *notes]:
        warnings.warn(note, SparsekitWarning, stacklevel=6)


def _matches(name: str, patterns: list[str]) -> bool:
    return any(re.search(pattern, name) for pattern in patterns)
