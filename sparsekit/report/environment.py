"""The machine, the versions, the backends and the profile in use."""

import dataclasses
import importlib.metadata
import platform
from collections.abc import Mapping
from typing import Any

import torch

from .. import __version__
from ..backends.registry import BACKENDS, CPU, unavailable
from ..backends.source import runtime
from ..host import devices, disk, machine
from ..planning import store
from ..planning.probes import cache
from ..weights.formats import FORMATS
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
        "backends": _support(CPU),
        "gpus": [
            {"device": str(device), **dataclasses.asdict(gpu), "backends": _support(device)}
            for device in devices.gpus()
            if (gpu := devices.gpu(device))
        ],
        "cache": folder and str(folder),
        "profile": {
            "path": place and str(place),
            "probed": list(cache.sections()),
            "calibrated": [
                {key: getattr(s, key) for key in ("device", "dtype", "threads", "held_out_error")}
                for s in (profile.sections if profile else ())
            ],
        },
    }


def _support(device: torch.device) -> dict[str, dict[str, str | None]]:
    return {
        name: {each.name: unavailable(name, each, device) for each in FORMATS.values()}
        for name in BACKENDS
    }


def describe(facts: Mapping[str, Any]) -> str:
    host, profile = facts["machine"], facts["profile"]
    calibrated = [
        f"{each['dtype']} for {text.place(each['device'], each['threads'])}"
        for each in profile["calibrated"]
    ]
    scaled = (
        f", scaled by a quick timing in {', '.join(profile['probed'])}" if profile["probed"] else ""
    )
    lines = {
        "CPU": f"{host['cpu']}, {text.plural(host['cpus'], 'CPU')}, {host['vectors']} kernels",
        "Caches": ", ".join(
            f"{level.upper()} {host[level] >> 10:,} KiB" for level in ("l1", "l2", "l3")
        ),
        "Threads": f"{host['threads']}, through {host['threading']}",
        "Versions": ", ".join(f"{name} {version}" for name, version in facts["versions"].items()),
        "Cache": facts["cache"] or "off",
        "Profile": f"{profile['path']}: {'; '.join(calibrated)}"
        if calibrated
        else f"none, so default prices are in use{scaled}",
    }
    opening = "This machine is calibrated, and ready."
    if not calibrated:
        opening = "sparsekit works here as it is; run `sparsekit calibrate` for better choices."
    head = "\n".join(f"{label + ':':<10}{value}" for label, value in lines.items())
    parts = [opening, head, *_describe_support("the CPU", facts["backends"])]
    for gpu in facts["gpus"]:
        capability = "compute capability {}.{}".format(*gpu["capability"])
        parts.append(f"{gpu['device']}: {gpu['name']}, {capability}, {gpu['runtime']}")
        parts += _describe_support(gpu["device"], gpu["backends"])
    return "\n\n".join(parts)


def _describe_support(where: str, backends: Mapping[str, Mapping[str, str | None]]) -> list[str]:
    formats, reasons = [], {}
    for name, every in backends.items():
        dtypes = [dtype for dtype, reason in every.items() if reason is None]
        formats.append(", ".join(dtypes) or "unavailable")
        # The table says well enough that a backend is for floats or for int8.
        is_for_int8 = all(each.is_quantized for each in BACKENDS[name].formats)
        support = {k: why for k, why in every.items() if FORMATS[k].is_quantized == is_for_int8}
        if len(set(support.values())) == 1:
            reasons[name] = next(iter(support.values()))
        else:
            reasons |= {f"{name} in {dtype}": reason for dtype, reason in support.items()}
    table = text.table({"backend": list(backends), f"runs on {where} in": formats}, left=(0, 1))
    return [table, *text.refusals({name: why for name, why in reasons.items() if why})]
