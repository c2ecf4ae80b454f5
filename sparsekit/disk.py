"""Where sparsekit keeps its files, and how it writes them."""

import os
import tempfile
from pathlib import Path

import platformdirs


def cache_folder() -> Path | None:
    """The folder for profiles and compiled kernels, or None when the cache is turned off."""
    if os.environ.get("SPARSEKIT_NO_CACHE", "") not in ("", "0"):
        return None
    if chosen := os.environ.get("SPARSEKIT_CACHE_DIR"):
        return Path(chosen).expanduser()
    try:
        folder = platformdirs.user_cache_path("sparsekit")
    except (KeyError, RuntimeError):  # a user with no home folder
        return None
    return folder if folder.is_absolute() else None


def write_atomically(path: Path, content: bytes) -> None:
    """Readers see the old file or the new one, never a part. New files and folders are private."""
    for folder in reversed(path.parents):
        if not folder.is_dir():
            folder.mkdir(mode=0o700, exist_ok=True)
    descriptor, partial = tempfile.mkstemp(dir=path.parent, prefix=path.name, suffix=".partial")
    try:
        with os.fdopen(descriptor, "wb") as file:
            file.write(content)
        os.replace(partial, path)
    except BaseException:
        Path(partial).unlink(missing_ok=True)
        raise
