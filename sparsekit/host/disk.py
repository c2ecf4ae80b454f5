"""Where sparsekit keeps its files, and how it writes them."""

import contextlib
import errno
import os
import re
import secrets
from collections.abc import Iterator
from pathlib import Path

_OWN_NAMES = {
    "kernels": r"\w+-[0-9a-f]{24}\.kernel",
    "probes": r"\w+-[0-9a-f]{16}\.json",
    "profiles": r"[0-9a-f]{16}\.json(\.[0-9a-f]{8}\.old)?",
}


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


def make_folder(folder: Path) -> None:
    """Make a folder and its parents. Each one that is new is private to this user."""
    for each in reversed([folder, *folder.parents]):
        if not each.is_dir():
            each.mkdir(mode=0o700, exist_ok=True)


def read_trusted(path: Path) -> bytes:
    """The content of a file that only this user, or root, can have written."""
    with path.open("rb") as file:
        status = os.fstat(file.fileno())
        if os.name == "posix" and (
            status.st_uid not in (0, os.geteuid()) or status.st_mode & 0o022
        ):
            raise PermissionError(errno.EACCES, "others may have written it", str(path))
        return file.read()


def write_atomically(path: Path, content: bytes) -> None:
    """Write one of our own files, which is private, and the folders that it is in."""
    make_folder(path.parent)
    with replacing(path, is_private=True) as partial:
        partial.write_bytes(content)


@contextlib.contextmanager
def replacing(path: Path, is_private: bool = False) -> Iterator[Path]:
    """Yield a path to write, which then takes a file's place. Readers never see a part of it.

    Unless it `is_private`, it takes the file's permissions too.
    """
    path = path.resolve()
    if path.exists() and not path.is_file():
        raise OSError(errno.EEXIST, "it exists, and is not a file", str(path))
    partial = path.with_name(f"{path.name[:100]}.{secrets.token_hex(4)}.partial")
    try:
        partial.touch(0o600 if is_private else 0o666, exist_ok=False)
        mode = (path if path.exists() and not is_private else partial).stat().st_mode
        yield partial
        with partial.open("r+b") as file:
            os.fsync(file.fileno())
        partial.chmod(mode)
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)


@contextlib.contextmanager
def alone_in(folder: Path) -> Iterator[None]:
    """Lock a folder against other writers, where the system can. No lock file is left behind."""
    with contextlib.ExitStack() as stack:
        with contextlib.suppress(ImportError, OSError):
            import fcntl

            stack.callback(os.close, descriptor := os.open(folder, os.O_RDONLY))
            fcntl.flock(descriptor, fcntl.LOCK_EX)
            stack.callback(
                fcntl.flock, descriptor, fcntl.LOCK_UN
            )  # a forked child may hold it open
        yield


def own_files(kind: str) -> list[Path]:
    """The "kernels", "probes" or "profiles" in the cache folder, and nothing else there."""
    folder = cache_folder()
    if folder is None or not (folder / kind).is_dir():
        return []
    pattern = re.compile(_OWN_NAMES[kind] + r"(\.[0-9a-f]{8}\.partial)?")
    paths = sorted((folder / kind).iterdir())
    return [path for path in paths if pattern.fullmatch(path.name) and path.is_file()]
