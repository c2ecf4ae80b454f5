"""Find, read and write this machine's profile."""

import dataclasses
import functools
import hashlib
import json
import os
import zlib
from pathlib import Path

from ..errors import InvalidValueError, warn
from ..host import disk
from .prices import Pricing, outdated, price
from .probes import cache
from .profiles import Profile, decode, encode, this_machine, this_machine_at_first

_REMEDY = "Run `sparsekit calibrate`"
_LARGEST = 16 << 20  # bytes; a real profile has a few hundred KB at most
_Stamp = tuple[Path, bool, tuple[int, ...] | None]


def location() -> Path | None:
    """Where the profile in use is, or would be."""
    if named := os.environ.get("SPARSEKIT_PROFILE"):
        return Path(named).expanduser()
    folder = disk.cache_folder()
    return None if folder is None else folder / "profiles" / _file_names()[0]


def is_named() -> bool:
    return bool(os.environ.get("SPARSEKIT_PROFILE"))


def current() -> Profile | None:
    """The profile in use, or None for the packaged defaults."""
    return _load(_stamp())


def current_pricing(device: str, format_name: str, threads: int) -> Pricing:
    return _pricing(_stamp(), None if is_named() else cache.stamp(), device, format_name, threads)


def save(profile: Profile, path: Path) -> Profile:
    """Store the sections, keeping the others that the file already has.

    A file that this machine cannot use is copied aside first, with a warning.
    """
    disk.make_folder(path.parent)
    with disk.alone_in(path.parent):
        sections = {}
        if (stored := _or_earlier(path)).is_file() and stored.stat().st_size:
            try:
                sections = {section.key: section for section in read(stored).sections}
            except InvalidValueError as error:
                copy = _set_aside(stored)
                warn(f"{stored} is replaced, since {error}. What it held is now in {copy}")
        sections |= {section.key: section for section in profile.sections}
        merged = dataclasses.replace(profile, sections=tuple(sections.values()), path=path)
        disk.write_atomically(path, encode(merged))
    return merged


def _set_aside(path: Path) -> Path:
    content = path.read_bytes()
    copy = path.with_name(f"{path.name}.{zlib.crc32(content):08x}.old")
    disk.write_atomically(copy, content)
    return copy


def read(path: Path) -> Profile:
    """A profile that was made for this kind of machine."""
    profile = read_any(path)
    for fact, value in this_machine().items():
        theirs = profile.machine.get(fact)
        if theirs != value and theirs != this_machine_at_first()[fact]:
            raise InvalidValueError(
                f"it was made where {fact} is {theirs!r}, and here it is {value!r}"
            )
    return profile


def read_any(path: Path) -> Profile:
    try:
        with path.open("rb") as file:
            return decode(file.read(_LARGEST), path)
    except OSError as error:
        raise InvalidValueError(f"it cannot be read ({error.strerror})") from None


@functools.cache
def _file_names() -> list[str]:
    """The name of this machine's profile, and the name that version 0.1.0 gave it."""
    texts = [json.dumps(each, sort_keys=True) for each in (this_machine(), this_machine_at_first())]
    return [f"{hashlib.sha256(text.encode()).hexdigest()[:16]}.json" for text in texts]


def _or_earlier(path: Path) -> Path:
    """The path; or, if this machine's own profile is only under its earlier name, that."""
    name, earlier = _file_names()
    if name == earlier or path.name != name or path.exists():
        return path
    return path.with_name(earlier) if path.with_name(earlier).exists() else path


def _stamp() -> _Stamp | None:
    """A cache key that changes whenever the profile in use does."""
    path = location()
    if path is None:
        return None
    try:
        status = (path := _or_earlier(path)).stat()
    except OSError:
        return (path, True, None) if is_named() else None
    return path, is_named(), (status.st_ino, status.st_mtime_ns, status.st_size)


@functools.lru_cache(8)
def _load(stamp: _Stamp | None) -> Profile | None:
    if stamp is None:
        return None
    path, was_named, _ = stamp
    try:
        profile = read(path)
    except InvalidValueError as error:
        if was_named:
            raise InvalidValueError(
                f"SPARSEKIT_PROFILE names {path}, but {error}. {_REMEDY}, or unset the variable."
            ) from None
        warn(f"the profile {path} is not used: {error}. {_REMEDY} to replace it.")
        return None
    if stale := sorted({name for section in profile.sections for name in outdated(section)}):
        names = ", ".join(stale)
        warn(f"{path} has no current prices for {names}, so defaults stand in. {_REMEDY}.")
    return profile


@functools.lru_cache(64)
def _pricing(
    stamp: _Stamp | None, probes: object, device: str, format_name: str, threads: int
) -> Pricing:
    return price(
        _load(stamp), device, format_name, threads, cache.sections(device) if probes else None
    )
