"""Keep the prices that probes gave, in memory and in the cache folder. Each format has its own."""

import contextlib
import functools
import hashlib
import json
import os
from pathlib import Path

from ...errors import InvalidValueError
from ...host import disk
from ...weights.formats import FORMATS
from .. import packaged
from ..profiles import Profile, Section, decode, encode, this_machine

_taken: dict[tuple[Path | None, str, str], Section] = {}  # by cache folder, device and format


def is_off() -> bool:
    return os.environ.get("SPARSEKIT_NO_PROBE", "") not in ("", "0")


def stamp() -> tuple[object, ...] | None:
    """A cache key that changes whenever `sections` does."""
    return None if is_off() else (disk.cache_folder(), len(_taken))


def sections(device: str = "cpu") -> dict[str, Section]:
    """The probed prices of the device with this name in a profile, by format."""
    if is_off():
        return {}
    folder, taken = disk.cache_folder(), _taken.copy()  # another thread may be adding to it
    fresh = {key[2]: each for key, each in taken.items() if key[:2] == (folder, device)}
    return _stored(folder, device) | fresh


def keep(section: Section) -> None:
    folder = disk.cache_folder()
    _taken[folder, section.device, section.dtype] = section
    if folder is not None:
        content = encode(Profile(this_machine(), (section,)))
        with contextlib.suppress(OSError):  # nowhere to write costs only another probe
            disk.write_atomically(_path(folder, section.device, section.dtype), content)


@functools.cache
def _stored(folder: Path | None, device: str) -> dict[str, Section]:
    """Read once, so that another process's probe cannot change this one's plans midway."""
    found: dict[str, Section] = {}
    if folder is None:
        return found
    for name in FORMATS:
        with contextlib.suppress(OSError, InvalidValueError, ValueError):  # it is probed again
            (found[name],) = decode(_path(folder, device, name).read_bytes()).sections
    return found


def _path(folder: Path, device: str, format_name: str) -> Path:
    return folder / "probes" / f"{format_name}-{_identity(device)}.json"


@functools.cache
def _identity(device: str) -> str:
    """A hash of all that a probe's prices depend on."""
    waiting = os.environ.get("OMP_WAIT_POLICY", "").lower()  # on which a launch's cost depends
    facts = [this_machine(), device, waiting, packaged.fingerprint()]
    return hashlib.sha256(json.dumps(facts, sort_keys=True).encode()).hexdigest()[:16]
