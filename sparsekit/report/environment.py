"""The machine, the versions, the backends and the profile in use."""

import dataclasses
import importlib.metadata
import platform
from collections.abc import Mapping
from typing import Any

import torch

from .. import __version__, disk, machine
from ..backends.registry import BACKENDS, unavailable
from ..backends.source import runtime
from ..cost import store
from ..matrix import FLOATS, dtype_name
from . import text


def environment() -> dict[str, Any]:
    profile, folder, place = store.current(), disk.cache_folder(), store.location()
    libraries = ["torch", "numba", "llvmlite", "numpy", "scipy"]
    return {
        "machine": {
            "cpu": machine.cpu_name(),
            "cpus": machine.cpu_count(),
            "vectors": runtime().target.name,
            **dataclasses.asdict(machine.caches()),
            "threads": torch.get_num_threads(),
            "threading": runtime().threads.kind,
        },
        "versions": {
            "sparsekit": __version__,
            "python": platform.python_version(),
            **{name: importlib.metadata.version(name) for name in libraries},
        },
        "backends": {
            name: {dtype_name(each): unavailable(name, each) for each in FLOATS}
            for name in BACKENDS
        },
        "cache": folder and str(folder),
        "profile": {
            "path": place and str(place),
            "calibrated": [
                {
                    "device": s.device,
                    "dtype": s.dtype,
                    "threads": s.threads,
                    "held_out_error": s.held_out_error,
                }
                for s in (profile.sections if profile else ())
            ],
        },
    }


def describe(facts: Mapping[str, Any]) -> str:
    host, profile = facts["machine"], facts["profile"]
    calibrated = [
        f"{each['dtype']} on {text.plural(each['threads'], 'thread')}"
        for each in profile["calibrated"]
    ]
    lines = {
        "CPU": f"{host['cpu']}, {text.plural(host['cpus'], 'CPU')}, {host['vectors']} kernels",
        "Caches": ", ".join(
            f"{level.upper()} {host[level] >> 10:,} KiB" for level in ("l1", "l2", "l3")
        ),
        "Threads": f"{host['threads']}, through {host['threading']}",
        "Versions": ", ".join(f"{name} {version}" for name, version in facts["versions"].items()),
        "Cache": facts["cache"] or "off",
        "Profile": f"{profile['path']}: {', '.join(calibrated)}"
        if calibrated
        else "none, so default prices are in use. Run `sparsekit calibrate`.",
    }
    rows = [
        [
            name,
            ", ".join(dtype for dtype, reason in support.items() if reason is None)
            or "unavailable",
        ]
        for name, support in facts["backends"].items()
    ]
    reasons = {
        f"{name} in {dtype}": reason
        for name, support in facts["backends"].items()
        for dtype, reason in support.items()
        if reason
    }
    head = "\n".join(f"{label + ':':<10}{value}" for label, value in lines.items())
    return "\n\n".join(
        [head, text.table(rows, ["backend", "runs here in"], left=(0, 1)), *text.refusals(reasons)]
    )
