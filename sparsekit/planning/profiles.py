"""A machine's fitted models, and their file format (see docs/calibration.md)."""

import dataclasses
import functools
import json
import platform
import zlib
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numba
import torch

from ..errors import InvalidValueError
from ..host import machine
from ..kernels.cpu.jit.target import host_target
from ..migrations import Renamed, renamed
from .cost_model import Model

FORMAT, VERSION = "sparsekit-profile", 1


@dataclass(frozen=True)
class Section(Renamed):
    """The models from one run of the calibration."""

    device: str
    dtype: str  # the name of a weight format
    threads: int
    control: float  # seconds for a fixed dense product: how fast this machine is
    models: Mapping[str, Model]
    held_out_error: float  # the median error of speed-ups on weights left out of the fit
    busy: bool = False

    @property
    def key(self) -> tuple[str, str, int]:
        return self.device, self.dtype, self.threads


@dataclass(frozen=True)
class Profile:
    """What `calibrate` measured, and where it is stored."""

    machine: Mapping[str, Any]
    sections: tuple[Section, ...] = ()
    path: Path | None = None

    def to_dict(self) -> dict[str, Any]:
        sections = [dataclasses.asdict(section) for section in self.sections]
        return {
            "format": FORMAT,
            "version": VERSION,
            "machine": dict(self.machine),
            "sections": sections,
        }


@functools.cache
def this_machine() -> Mapping[str, Any]:
    """All that prices depend on. Like hosts share it: it has no host name and no core count."""
    return {
        "cpu": machine.cpu_name(),
        "architecture": platform.machine(),
        "vectors": host_target().name,
        **dataclasses.asdict(machine.caches()),
        "torch": _minor(torch.__version__),
        "numba": _minor(numba.__version__),
    }


@functools.cache
def this_machine_at_first() -> Mapping[str, Any]:
    """`this_machine`, as version 0.1.0 had it. That differs on Arm, on Macs and on Windows."""
    return {**this_machine(), **machine.as_first_described()}


def encode(profile: Profile) -> bytes:
    document = profile.to_dict()
    sealed = document | {"crc32": _checksum(document)}
    return (json.dumps(sealed, indent=1, allow_nan=False) + "\n").encode()


def _checksum(document: Mapping[str, Any]) -> int:
    return zlib.crc32(json.dumps(document, sort_keys=True).encode())


def decode(content: bytes, path: Path | None = None) -> Profile:
    """A whole profile, or an error that says what is wrong with it."""
    try:
        document = json.loads(content)
    except (ValueError, RecursionError) as error:
        raise InvalidValueError(f"it is not valid JSON ({error})") from None
    if not isinstance(document, dict) or document.get("format") != FORMAT:
        raise InvalidValueError("it is not a sparsekit profile")
    if (version := _field(document, "version", int)) != VERSION:
        raise InvalidValueError(
            f"its format is version {version}, and this release reads {VERSION}"
        )
    sections = tuple(_section(section) for section in _field(document, "sections", list))
    if "crc32" in document and document.pop("crc32") != _checksum(document):
        raise InvalidValueError("it is damaged, or was edited without removing its crc32 field")
    return Profile(_field(document, "machine", dict), sections, path)


def _section(fields: Any) -> Section:
    _field(fields, "models", dict)
    return Section(
        device=_field(fields, "device", str),
        dtype=_field(fields, "dtype", str),
        threads=int(_amount(fields, "threads", least=1)),
        control=_amount(fields, "control", least=1e-12),
        models={name: _model(model) for name, model in renamed(fields)["models"].items()},
        held_out_error=_amount(fields, "held_out_error"),
        busy=_field(fields, "busy", bool),
    )


def _model(fields: Any) -> Model:
    prices = {kind: _amount(fields["prices"], kind) for kind in _field(fields, "prices", dict)}
    if not any(prices.values()):
        raise InvalidValueError("it has a model with no price above zero")
    return Model(prices, _amount(fields, "error"), _field(fields, "revision", int))


def _field(fields: Any, name: str, kind: Any) -> Any:
    if not isinstance(fields, dict) or not isinstance(fields.get(name), kind):
        raise InvalidValueError(f"its field {name!r} is missing or of the wrong type")
    return fields[name]


def _amount(fields: Any, name: str, least: float = 0) -> float:
    value = _field(fields, name, int | float)
    if not least <= value < 1e9:
        raise InvalidValueError(f"its field {name!r} is {value}, which is out of range")
    return float(value)


def _minor(version: str) -> str:
    return ".".join(version.split(".")[:2])
