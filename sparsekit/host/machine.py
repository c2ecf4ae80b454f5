"""Facts about the host that tilings and profiles depend on."""

import contextlib
import ctypes
import dataclasses
import functools
import os
import platform
import subprocess
import sys
from dataclasses import dataclass
from pathlib import Path, PurePosixPath
from typing import Any

import llvmlite.binding as llvm

from . import windows

_ROOT = Path("/")  # under which Linux describes itself


@dataclass(frozen=True)
class Caches:
    """Data cache sizes in bytes: `l1` and `l2` for one core, `l3` for the cores that share it."""

    l1: int = 32 << 10
    l2: int = 512 << 10
    l3: int = 8 << 20

    @classmethod
    def of(cls, sizes: dict[str, int]) -> "Caches":
        """A level that the system does not report keeps a modest default."""
        return cls(**{level: size for level, size in sizes.items() if size > 0})


@functools.cache
def caches() -> Caches:
    if sys.platform == "darwin":
        return Caches.of(_apple_silicon_caches() or _darwin_caches())
    return Caches.of(windows.caches() if sys.platform == "win32" else _linux_caches())


@functools.cache
def cpu_name() -> str:
    """The system's name for the CPU. Linux has none for an Arm one, so there it is LLVM's."""
    if name := _reported_name():
        return name
    core = llvm.get_host_cpu_name()
    return _vague_name() if sys.platform == "win32" or core == "generic" else core


def as_first_described() -> dict[str, Any]:
    """The name and caches that version 0.1.0 found here, and stored in its profiles."""
    sizes = _darwin_caches() if sys.platform == "darwin" else _linux_caches()
    return {"cpu": _reported_name() or _vague_name(), **dataclasses.asdict(Caches.of(sizes))}


def cpu_count() -> int:
    """How many logical CPUs this process may run on."""
    return len(allowed_cpus()) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def allowed_cpus() -> set[int]:
    """On Linux, the CPUs of this thread and of OpenMP's places.

    Under `OMP_PROC_BIND`, OpenMP confines the main thread to one place as it is loaded, and every
    thread that is started later inherits that.
    """
    cpus, loaded = os.sched_getaffinity(0), ctypes.CDLL(None)  # torch loads its OpenMP for all
    for place in range(loaded.omp_get_num_places() if hasattr(loaded, "omp_get_num_places") else 0):
        numbers = (ctypes.c_int * loaded.omp_get_place_num_procs(place))()
        loaded.omp_get_place_proc_ids(place, numbers)
        cpus.update(numbers)
    return cpus


def unbind_thread() -> None:
    """Let this thread run on any of the process's CPUs."""
    if hasattr(os, "sched_setaffinity"):
        with contextlib.suppress(OSError):  # a sandbox may forbid it
            os.sched_setaffinity(0, allowed_cpus())


@functools.cache
def memory_bytes() -> int | None:
    """The most memory that this process can have: the machine's, or its container's."""
    import psutil  # type: ignore[import-untyped]  # late, since few calls need it

    try:
        physical = psutil.virtual_memory().total
    except OSError:  # a sandbox may hide /proc
        return None
    return min([physical, *_cgroup_limits()])


def _cgroup_limits() -> list[int]:
    """The memory limits of this process's control group, and of those that it is within."""
    limits = []
    for line in _read("proc/self/cgroup").splitlines():
        controllers, _, path = line.partition(":")[2].partition(":")
        if controllers == "":
            folder, file = "sys/fs/cgroup", "memory.max"
        elif "memory" in controllers.split(","):  # the first version of cgroups
            folder, file = "sys/fs/cgroup/memory", "memory.limit_in_bytes"
        else:
            continue
        group = PurePosixPath(path)
        limits += [_read(f"{folder}{each}/{file}") for each in [group, *group.parents]]
    return [int(limit) for limit in limits if limit.isdigit()]


def _reported_name() -> str | None:
    if sys.platform == "darwin":
        return _sysctl("machdep.cpu.brand_string")
    for line in _read("proc/cpuinfo").splitlines():
        if line.startswith("model name"):
            return line.partition(":")[2].strip()
    return None


def _vague_name() -> str:
    return platform.processor() or platform.machine()


def _linux_caches() -> dict[str, int]:
    sizes = {}
    for folder in (_ROOT / "sys/devices/system/cpu/cpu0/cache").glob("index*"):
        level, kibibytes = _read(folder / "level"), _read(folder / "size").removesuffix("K")
        holds_data = _read(folder / "type") != "Instruction"
        if holds_data and level in ("1", "2", "3") and kibibytes.isdigit():
            sizes[f"l{level}"] = int(kibibytes) << 10
    return sizes


def _apple_silicon_caches() -> dict[str, int]:
    """Those of the performance cores. The L2 that a cluster shares stands for L3 too."""
    l1, shared, cores = (
        _sysctl_number(f"hw.perflevel0.{key}")
        for key in ("l1dcachesize", "l2cachesize", "cpusperl2")
    )
    if platform.machine() != "arm64" or not (l1 and shared and cores):
        return {}
    return {"l1": l1, "l2": shared // cores, "l3": shared}


def _darwin_caches() -> dict[str, int]:
    """An Intel Mac's. On Apple's own CPUs, these keys describe the efficiency cores."""
    keys = {"l1": "hw.l1dcachesize", "l2": "hw.l2cachesize", "l3": "hw.l3cachesize"}
    return {level: _sysctl_number(key) for level, key in keys.items()}


def _sysctl_number(key: str) -> int:
    return int(text) if (text := _sysctl(key)).isdigit() else 0


def _sysctl(key: str) -> str:
    command = ["/usr/sbin/sysctl", "-n", key]  # which a service may not have on its PATH
    try:
        return subprocess.check_output(command, text=True, stderr=subprocess.DEVNULL).strip()
    except (OSError, subprocess.CalledProcessError):
        return ""


def _read(path: str | Path) -> str:
    try:
        return (_ROOT / path).read_text(errors="replace").strip()
    except OSError:
        return ""
