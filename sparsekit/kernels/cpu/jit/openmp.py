"""Find the OpenMP that torch has loaded, and start its team on a kernel."""

import ctypes
import sys
from collections.abc import Callable
from typing import Any, NamedTuple

from ....host import windows

WINDOWS_LIBRARIES = "libiomp5md.dll", "vcomp140.dll"  # torch's on x86 and on Arm


class OpenMp(NamedTuple):
    # Takes a kernel's address, a job, the team's size and a zero, as GOMP_parallel does.
    parallel: Callable[[ctypes.c_void_p, bytes, int, int], None]
    thread_number: int  # the address of omp_get_thread_num


def find(library: str) -> OpenMp | None:
    """The OpenMP that a loaded library uses, if it uses any."""
    try:
        if sys.platform != "win32":
            return by_gnu_names(ctypes.CDLL(library))  # a lookup searches its dependencies too
        loaded = filter(None, map(windows.loaded_library, WINDOWS_LIBRARIES))
        return next(map(by_microsoft_names, loaded), None)
    except (OSError, AttributeError):
        return None


def by_gnu_names(handle: Any) -> OpenMp:
    """GCC's interface, which LLVM's and Intel's libraries have too, except on Windows."""
    parallel = handle.GOMP_parallel
    parallel.restype = None  # void GOMP_parallel(void (*)(void *), void *, unsigned, unsigned)
    return OpenMp(parallel, _address(handle.omp_get_thread_num))


def by_microsoft_names(handle: Any) -> OpenMp:
    """The interface that Microsoft's compiler calls, which Intel's library has too."""
    set_team, fork = handle._vcomp_set_num_threads, handle._vcomp_fork
    set_team.restype = fork.restype = None  # void _vcomp_fork(int if, int count, void (*)(), ...)

    def parallel(kernel: ctypes.c_void_p, job: bytes, team: int, _: int) -> None:
        set_team(team)  # for the next fork alone
        fork(1, 1, kernel, job)

    return OpenMp(parallel, _address(handle.omp_get_thread_num))


def _address(function: Any) -> int:
    return ctypes.cast(function, ctypes.c_void_p).value or 0
