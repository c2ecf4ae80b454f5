"""Give transformers the tensors of files that it cannot read: compact ones, or compressed-tensors'.

A plug-in cannot pass it a state_dict, but it can change the list of files. So that list gets one
tiny pickle, which unpickles as a state_dict whose tensors are each read when they are indexed.
"""

import contextlib
import os
import tempfile
import weakref
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from ...files import folders
from ...files.archive import Item
from ...files.reading import opened_together
from .renaming import renamed


class _Slice:
    def __init__(self, shape: Sequence[int], read: Callable[[], Tensor]) -> None:
        self._read, self.get_shape = read, lambda: list(shape)

    def __getitem__(self, index: Any) -> Tensor:
        return self._read().to_dense()[index]


class _State(dict[str, _Slice]):
    def __reduce__(self) -> tuple[Any, ...]:
        return _waiting_state, (id(self),)


_waiting: "weakref.WeakValueDictionary[int, _State]" = weakref.WeakValueDictionary()


def _waiting_state(key: int) -> _State:
    return _waiting[key]


def blank(shape: Sequence[int], dtype: torch.dtype) -> Tensor:
    """Zeros that take no memory."""
    return torch.zeros((), dtype=dtype, device="cpu").expand(shape)


def stand_in(
    files: list[str] | None,
    model: Any,
    rules: Any,
    is_taken: Callable[[str], bool],
    dtype: torch.dtype,
) -> tuple[dict[str, Item], Callable[[], object]]:
    """Return the items by the model's names, or none if transformers can read the files itself.

    The function that comes with them closes the files. A tensor that `is_taken` comes as a blank.
    """
    with contextlib.ExitStack() as stack:
        if not (files and (archive := stack.enter_context(opened_together(files)))):
            return {}, stack.close
        config = folders.config(Path(files[0]).parent)  # an Auto class changes the model's
        saved = config.get("dtype") or config.get("torch_dtype")
        keeps_dtypes = archive.kind == "compact" and dtype is getattr(torch, str(saved), dtype)
        archive, tied, state = renamed(archive, model, rules), model.all_tied_weights_keys, _State()
        places = model.state_dict(keep_vars=True)
        for name, item in archive.items.items():
            if item.scaled and name not in (*archive.ties, *archive.ties.values()):
                tied.pop(name, None)  # rounding has given it a weight of its own
            pair = {name, archive.ties.get(name)}
            if name in archive.ties and pair <= {*tied, *tied.values()} & places.keys():
                continue  # transformers will tie them
            place = places.get(name)
            is_float = (
                place is not None and place.is_floating_point() and item.dtype.is_floating_point
            )
            if is_float and keeps_dtypes:
                place.data = place.data.to(torch.promote_types(place.dtype, item.dtype))
            empty = blank(item.shape, place.dtype).detach if is_taken(name) else None
            state[name] = _Slice(item.shape, empty or item.map or item.read)
        _waiting[id(state)] = state
        stack.callback(state.clear)
        descriptor, path = tempfile.mkstemp(".bin")
        stack.callback(Path(path).unlink)
        os.close(descriptor)
        torch.serialization.add_safe_globals([_waiting_state])
        torch.save(state, path)
        files[:] = [path]
        return archive.items, weakref.finalize(model, stack.pop_all().close)
