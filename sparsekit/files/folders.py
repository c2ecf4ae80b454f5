"""Find the files of a Hugging Face model: in a folder, or by an index of shards."""

import json
import re
from pathlib import Path
from typing import Any

from ..errors import InvalidValueError
from . import kinds
from .archive import blaming, first_line, some

INDEX = ".index.json"
COMPACT = "sparsekit.safetensors"  # what `save_pretrained` writes
_USUAL = ("model.safetensors", "pytorch_model.bin", COMPACT)
_STOCK = re.compile(r"(model([.-].+)?\.safetensors|pytorch_model([.-].+)?\.bin)(\.index\.json)?")
_WEIGHTS = (".safetensors", ".bin", ".pt", ".pth", ".ckpt")
_OF_TRAINING = re.compile("training_args|optimizer|scheduler|scaler|rng_state")
SHARD = re.compile(r"(.*)-([0-9]{5})-of-([0-9]{5})(\.\w+)")


def entry_point(folder: Path) -> Path | list[Path]:
    """The folder's weights: an index, one file, or a list of shards that have no index."""
    names = chosen([path.name for path in folder.iterdir() if not path.is_dir()])
    paths = [folder / name for name in names]
    return present(paths) if SHARD.fullmatch(names[0]) else paths[0]


def chosen(names: list[str]) -> list[str]:
    """`entry_point`, among the names of a folder's files."""
    files = {name.lower(): name for name in sorted(names) if not _OF_TRAINING.match(name.lower())}
    for name in (each for usual in _USUAL for each in (usual, usual + INDEX)):
        if name in files:
            return [files[name]]
    for suffix in (INDEX, *_WEIGHTS):
        found = [name for lower, name in files.items() if lower.endswith(suffix)]
        if found and (shard := SHARD.fullmatch(found[0])):
            stem, _, count, ending = shard.groups()
            shards = [f"{stem}-{i + 1:05}-of-{count}{ending}" for i in range(int(count))]
            if set(found) <= set(shards):
                return shards
        if len(found) > 1:
            raise InvalidValueError(f"it has {some(found)}; name one of them, on this machine")
        if found:
            return found
    for name in files.values():
        if (kind := kinds.by_name(name)) in ("GGUF", "ONNX"):
            raise InvalidValueError(f"it has only {name!r}, and {kinds.REFUSALS[kind]}")
    raise InvalidValueError("it is a folder with no .safetensors, .bin, .pt or .pth file in it")


def is_named_as_stock(path: Path) -> bool:
    """Whether transformers might look for weights under this name."""
    return _STOCK.fullmatch(path.name.lower()) is not None


def stock_weights(folder: Path) -> list[str]:
    return sorted(path.name for path in folder.glob("*") if is_named_as_stock(path))


def rivals(folder: Path) -> list[str]:
    """Notes on other safetensors files beside the usual one, which may hold the pruned model."""
    names = sorted(path.name for path in folder.glob("*.safetensors"))
    others = [name for name in names if name != _USUAL[0]]
    return [f"Only {_USUAL[0]} is read, and not {some(others)}."] if [] != others != names else []


def weight_map(index: Path) -> dict[str, Path]:
    places = read_json(index).get("weight_map")
    if not (isinstance(places, dict) and all(isinstance(each, str) for each in places.values())):
        raise InvalidValueError("it has no weight_map from tensors' names to files")
    for name in set(places.values()):
        if Path(name).name != name or not name.lower().endswith(_WEIGHTS) or "\0" in name:
            raise InvalidValueError(f"it names {name!r}, which is not a file of weights beside it")
    return {tensor: index.with_name(name) for tensor, name in places.items()}


def present(shards: list[Path]) -> list[Path]:
    if missing := [path.name for path in shards if not path.is_file()]:
        raise InvalidValueError(f"the shard {some(missing)} is missing; fetch the model again")
    return shards


def config(folder: Path) -> dict[str, Any]:
    with blaming(path := folder / "config.json"):
        return read_json(path) if path.is_file() else {}


def read_json(path: Path) -> dict[str, Any]:
    try:
        document = json.loads(path.read_bytes())
    except (RecursionError, ValueError) as error:
        raise InvalidValueError(f"it is not valid JSON ({first_line(error)})") from None
    if not isinstance(document, dict):
        raise InvalidValueError("it is not a JSON object")
    return document
