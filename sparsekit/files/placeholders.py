"""`torch.load` with `weights_only=True`, with an inert stand-in for each object that it refuses.

Nothing that a file names is imported or called. Its name is allowed as that of a class of our own,
which drops whatever it is given.
"""

import re
import threading
import warnings
from collections import OrderedDict
from pathlib import Path
from typing import Any, NamedTuple

import torch

from ..errors import InvalidValueError
from .archive import first_line

MOST_TRIES = 200
_UNKNOWN = re.compile(r"Unsupported global: GLOBAL (\S+)")
_FILLED = re.compile(r"Can only (SETITEM|append|extend).* but got <class '(\S+)'>")
_loading = threading.Lock()  # what torch allows is the same for the whole process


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
        stand_ins[name] = _owner if name == "builtins.getattr" else _placeholder(name, layers)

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
            elif (found := _FILLED.search(str(error))) and found[2] in stand_ins:
                stand_ins[found[2]] = _emptied(OrderedDict if found[1] == "SETITEM" else list)
            else:
                raise InvalidValueError(_cause(error, sorted(stand_ins))) from None
    raise InvalidValueError(remedy(sorted(stand_ins)[0]))


def _load_with(stand_ins: dict[str, Any], path: Path, is_mapped: bool) -> Any:
    allowed: list[Any] = [(stand_in, name) for name, stand_in in stand_ins.items()]
    with _loading, warnings.catch_warnings(), torch.serialization.safe_globals(allowed):
        warnings.simplefilter("ignore")  # of pickle protocols, and of sparse tensors in beta
        # torch takes a path that ends in .safetensors for one, and can map nothing but a path.
        if is_mapped and path.suffix != ".safetensors":
            return torch.load(path, "cpu", weights_only=True, mmap=True)
        with path.open("rb") as file:
            return torch.load(file, "cpu", weights_only=True, mmap=False)


def _placeholder(name: str, layers: list[str]) -> type:
    """A class that torch's messages call `name`. Given weights, it adds that to `layers`."""

    class Placeholder:
        def __init__(self, *_: Any) -> None:
            pass

        def __setstate__(self, state: Any) -> None:
            own = state.get("_parameters") if isinstance(state, dict) else None
            if isinstance(own, dict) and any(getattr(t, "ndim", 0) > 1 for t in own.values()):
                layers.append(name)

    Placeholder.__module__, _, Placeholder.__qualname__ = name.rpartition(".")
    return Placeholder


def _emptied(container: type) -> type:
    """A stand-in for a kind of dict or list. torch fills only the plain ones."""
    return type("Emptied", (), {"__new__": lambda *_: container()})


def _owner(owner: Any, *_: Any) -> Any:
    """The stand-in for `getattr`, by which a pickle reaches a class's own way to make objects."""
    return owner if isinstance(owner, type) and "__setstate__" in vars(owner) else None


def remedy(name: str) -> str:
    return (
        f"it holds a pickled {name!r}, and loading a whole model or any such object could run any "
        "code; where you trust it, save only the model's state_dict()"
    )


def _cause(error: Exception, passed_over: list[str]) -> str:
    if found := re.search(r"GLOBAL (\S+) whose module", str(error)):
        return remedy(found[1])
    if re.search("Unsupported operand (149|140|147)", str(error)):
        return (
            "weights_only cannot read its pickle_protocol; where you trust it, load it and write "
            "it again by torch.save, with the default protocol"
        )
    if re.search("Invalid magic number|persistent id", str(error)):
        return "it is a pickle that torch.save did not write; save the tensors with that"
    if passed_over and not isinstance(error, EOFError) and "EOF" not in str(error):
        return remedy(passed_over[0])
    return f"it is cut short, or no torch.save file ({first_line(error).partition('. ')[0]})"
