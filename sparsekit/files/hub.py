"""Fetch a model from the Hugging Face hub: its config first, and then only the weights to read."""

import contextlib
import glob
import re
from collections.abc import Iterator
from pathlib import Path

from ..errors import InvalidValueError
from . import folders
from .conventions import refuse_quantised_model


def could_be_an_id(given: object, needs_owner: bool = True) -> bool:
    """Whether it is a string of the form `owner/name`, and no folder is called `owner`.

    A `Path` is always local, since it has lost any "./" that it was made with.
    """
    if not (isinstance(given, str) and re.fullmatch(r"(\w[\w.-]*/)?\w[\w.-]*", given, re.ASCII)):
        return False
    return not Path(given).parent.exists() if "/" in given else not needs_owner


def download(model: str) -> Path:
    """Return the folder that the files are in. A quantised model is refused beforehand."""
    try:
        import huggingface_hub as client
    except ImportError:
        raise InvalidValueError(
            "there is no such file; to take it for a hub id, install sparsekit's `hub` extra"
        ) from None

    def fetch(names: list[str], revision: str | None = None) -> Path:
        with _passing_on():
            patterns = [glob.escape(name) for name in names]
            return Path(client.snapshot_download(model, revision=revision, allow_patterns=patterns))

    folder = fetch(["config.json"])
    refuse_quantised_model(folders.config(folder))
    revision = folder.name  # the commit, so that all the files are of one version
    try:
        with _passing_on():
            listed = client.list_repo_files(model, revision=revision)
    except InvalidValueError:
        with contextlib.suppress(InvalidValueError, OSError):  # offline, the cache may have them
            folders.entry_point(folder)
            return folder
        raise
    wanted = folders.chosen([name for name in listed if "/" not in name])
    fetch(wanted, revision)
    if wanted[0].lower().endswith(folders.INDEX):
        shards = set(folders.weight_map(folder / wanted[0]).values())
        fetch([shard.name for shard in shards], revision)
    return folder


@contextlib.contextmanager
def _passing_on() -> Iterator[None]:
    """Keep the whole of the hub's message, whose remedy is seldom on its first line."""
    try:
        yield
    except Exception as error:  # its client passes on the errors of its HTTP library
        raise InvalidValueError(f"there is no such file, and from the hub: {said(error)}") from None


def said(error: Exception) -> str:
    return " ".join(str(error).split()) or type(error).__name__
