"""`torch.load` with `weights_only=True`, with an inert stand-in for each object that it refuses.

Nothing that a file names is imported or called. Its name is allowed as that of a class of our own,
which drops whatever it is given.
"""

import contextlib
import re
import threading
from collections import OrderedDict
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

import torch

from ...errors import InvalidValueError
from ...host.quiet import quietly
from ..archive import first_line

MOST_TRIES = 200
_UNKNOWN = re.compile(r"Unsupported global: GLOBAL (\S+)")
_FILLED = re.compile(r"Can only (SETITEM|append|extend).* but got <class '(\S+)'>")
_OLD_FORMAT = torch.serialization.MAGIC_NUMBER.to_bytes(10, "little")
_PLAIN_PICKLE = "it is a pickle that torch.save did not write; save the tensors with that"
_loading = threading.Lock()  # torch's list of what it allows is not safe to change from two threads


class _StandIn(type):
    """The type of a class that has another's name, but only on the thread that made it.

    What torch allows is the same for the whole process, and goes by name. Under a fixed name,
    another thread's `torch.load` would get a stand-in where it should raise an error.
    """

    _thread: int

    def __getattribute__(cls, name: str) -> Any:
        if name == "__module__" and threading.get_ident() != cls._thread:
            return __name__
        return super().__getattribute__(name)


def _stand_in(name: str, **methods: Any) -> type:
    module, _, own = name.rpartition(".")
    names = {"__module__": module, "__qualname__": own}
    return _StandIn("StandIn", (), {"_thread": threading.get_ident(), **names, **methods})


class Loaded(NamedTuple):
    content: Any
    passed_over: list[str]  # the names of the classes and functions that were stood in for
    layers: list[str]  # those of them that had weights of their own


def load(path: Path, is_zip: bool, is_mapped: bool) -> Loaded:
    """torch tells of one obstacle at a time, so it is tried until none is left."""
    stand_ins: dict[str, Any] = {}
    layers: list[str] = []

    def pass_over(name: str) -> None:
        name = name if "." in name else f"builtins.{name}"  # as torch's messages shorten it
        stand_ins[name] = _placeholder(name, layers)

    for attempt in range(MOST_TRIES):
        try:
            if attempt == 1 and is_zip:  # there, all the names can be had at once
                for name in torch.serialization.get_unsafe_globals_in_checkpoint(path):
                    pass_over(name)
            content = _load_with(stand_ins, path, is_mapped)
            return Loaded(content, sorted(stand_ins), list(dict.fromkeys(layers)))
        except (MemoryError, PermissionError):
            raise
        except Exception as error:  # an unpickler can raise anything
            if found := _UNKNOWN.search(str(error)):
                pass_over(found[1])
            elif (found := _FILLED.search(str(error))) and found[2] in stand_ins | _allowed():
                container = OrderedDict if found[1] == "SETITEM" else list
                stand_ins[found[2]] = _emptied(found[2], container)
            else:
                raise InvalidValueError(_cause(error, path, sorted(stand_ins))) from None
    raise InvalidValueError(remedy(sorted(stand_ins)[0]))


def _allowed() -> dict[str, Any]:
    """What the program has allowed torch to load, by name."""
    return {
        each[1] if isinstance(each, tuple) else f"{each.__module__}.{each.__qualname__}": each
        for each in torch.serialization.get_safe_globals()
    }


@contextlib.contextmanager
def _standing_in(stand_ins: dict[str, Any]) -> Iterator[None]:
    """Allow these, in place of any of their names.

    PyTorch Geometric allows `defaultdict`, which torch can then make but cannot fill.
    """
    displaced = [each for name, each in _allowed().items() if name in stand_ins]
    with torch.serialization.safe_globals(displaced):
        pass  # its end removes them
    try:
        with torch.serialization.safe_globals(list(stand_ins.values())):
            yield
    finally:
        torch.serialization.add_safe_globals(displaced)


def _load_with(stand_ins: dict[str, Any], path: Path, is_mapped: bool) -> Any:
    # It warns of pickle protocols, and of sparse tensors in beta.
    with _loading, quietly(), _standing_in(stand_ins):
        # torch takes a path that ends in .safetensors for one, and can map nothing but a path.
        if is_mapped and path.suffix != ".safetensors":
            return torch.load(path, "cpu", weights_only=True, mmap=True)
        with path.open("rb") as file:
            return torch.load(file, "cpu", weights_only=True, mmap=False)


def _placeholder(name: str, layers: list[str]) -> type:
    """A class that drops what it is given. Given weights, it adds its name to `layers`."""

    def note_weights(_: Any, state: Any) -> None:
        own = state.get("_parameters") if isinstance(state, dict) else None
        if isinstance(own, dict) and any(getattr(t, "ndim", 0) > 1 for t in own.values()):
            layers.append(name)

    if name == "builtins.getattr":
        return _stand_in(name, __new__=_owner)
    return _stand_in(name, __init__=lambda *_: None, __setstate__=note_weights)


def _emptied(name: str, container: type) -> type:
    """A stand-in for a kind of dict or list. torch fills only the plain ones."""
    return _stand_in(name, __new__=lambda *_: container())


def _owner(_: type, owner: Any, *__: Any) -> Any:
    """Stands for `getattr`, by which a pickle reaches a class's own way to make objects."""
    return owner if isinstance(owner, _StandIn) and "__setstate__" in vars(owner) else None


def remedy(name: str) -> str:
    return (
        f"it holds a pickled {name!r}, and loading a whole model or any such object could run any "
        "code; where you trust it, save only the model's state_dict()"
    )


def _cause(error: Exception, path: Path, passed_over: list[str]) -> str:
    with path.open("rb") as file:
        start = file.read(32)
    if start.startswith(b"\x80") and _OLD_FORMAT not in start:
        return _PLAIN_PICKLE
    if _OLD_FORMAT in start and "not in the zipfile format" in str(error):
        return (
            "it is in torch's format from before 1.6, which torch 2.16 and later cannot read "
            "safely; where you trust it, load it with weights_only=False and write it again by "
            "torch.save"
        )
    if found := re.search(r"GLOBAL (\S+) whose module", str(error)):
        return remedy(found[1])
    if re.search("Unsupported operand (149|140|147)", str(error)):
        return (
            "weights_only cannot read its pickle_protocol; where you trust it, load it and write "
            "it again by torch.save, with the default protocol"
        )
    if "persistent id" in str(error):
        return _PLAIN_PICKLE
    if passed_over and not isinstance(error, EOFError) and "EOF" not in str(error):
        return remedy(passed_over[0])
    return f"it is cut short, or no torch.save file ({first_line(error).partition('. ')[0]})"
