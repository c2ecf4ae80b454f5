"""Where sparsekit keeps its files, and how it writes them."""

import contextlib
import errno
import os
import secrets
from collections.abc import Iterator
from pathlib import Path


def cache_folder() -> Path | None:
    """The folder for profiles and compiled kernels, or None when the cache is turned off."""
    if os.environ.get("SPARSEKIT_NO_CACHE", "") not in ("", "0"):
        return None
    if chosen := os.environ.get("SPARSEKIT_CACHE_DIR"):
        return Path(chosen).expanduser()
    import platformdirs  # not needed where a folder is named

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
    with replacing(path, mode=0o600) as partial:
        partial.write_bytes(content)


@contextlib.contextmanager
def replacing(path: Path, mode: int = 0o666) -> Iterator[Path]:
    """A file to write, which then takes the place of `path` in one step, with its permissions."""
    path = path.resolve()
    if path.exists() and not path.is_file():
        raise OSError(errno.EEXIST, "it exists, and is not a file", str(path))
    partial = path.with_name(f"{path.name[:100]}.{secrets.token_hex(4)}.partial")
    partial.touch(mode, exist_ok=False)
    try:
        mode = (path if path.exists() else partial).stat().st_mode
        yield partial
        with partial.open("r+b") as file:
            os.fsync(file.fileno())
        partial.chmod(mode)
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)
