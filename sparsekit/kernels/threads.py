"""Run a kernel on several threads."""

import contextlib
import ctypes
import os
import struct
from concurrent.futures import ThreadPoolExecutor, wait

from . import memory
from .compiler import Kernel
from .job import Team

_team = struct.Struct(f"{len(Team._fields)}q").pack
_MOST_HELPERS = 1024  # a pool starts its threads only as they are needed


class Threads:
    """Borrows the OpenMP team of a loaded library, or else uses Python threads.

    Sharing torch's team matters: its threads spin for a while after each torch operation, and
    would compete with any others. numba's own threading layers reset torch's thread count, and
    either abort on concurrent calls or kill forked children.
    """

    def __init__(self, library: str | None = None) -> None:
        self._openmp = _find_openmp(library) if library else None
        self._pool = ThreadPoolExecutor(_MOST_HELPERS, "sparsekit")
        if hasattr(os, "register_at_fork"):
            os.register_at_fork(after_in_child=self._leave_parents_threads)

    @property
    def kind(self) -> str:
        return "Python threads" if self._openmp is None else "OpenMP"

    def run(self, kernel: Kernel, arguments: bytes, parts: int, team: int) -> None:
        """Do the job in at most `parts` parts, with a team of `team` threads.

        OpenMP ends the threads that a smaller team leaves out, so the team keeps its usual size
        and its spare threads do nothing.
        """
        taken = memory.counters(parts)
        if parts == 1:
            kernel.run(_team(0, 1, taken, 0) + arguments)
        elif self._openmp is not None:
            parallel, thread_number = self._openmp
            parallel(kernel.address, _team(0, parts, taken, thread_number) + arguments, team, 0)
        else:
            self._run_in_pool(kernel, [_team(i, parts, taken, 0) + arguments for i in range(parts)])

    def _run_in_pool(self, kernel: Kernel, jobs: list[bytes]) -> None:
        started = []
        try:
            # The pool closes as the interpreter exits; this thread then takes every unit itself.
            with contextlib.suppress(RuntimeError):
                for job in jobs[1:]:
                    started.append(self._pool.submit(kernel.run, job))
            kernel.run(jobs[0])
            wait(started)
        except BaseException:
            wait(started)  # after Ctrl-C the buffers must outlive the threads that use them
            raise

    def _leave_parents_threads(self) -> None:
        """A forked child has none of them, and would wait for ever on its parent's OpenMP team."""
        self._openmp = None
        self._pool = ThreadPoolExecutor(_MOST_HELPERS, "sparsekit")


def _find_openmp(library: str) -> tuple["ctypes._NamedFuncPointer", int] | None:
    try:
        handle = ctypes.CDLL(library)  # a lookup through it searches its dependencies too
        parallel, thread_number = handle.GOMP_parallel, handle.omp_get_thread_num
    except (OSError, AttributeError):
        return None
    parallel.argtypes = [ctypes.c_void_p, ctypes.c_char_p, ctypes.c_uint, ctypes.c_uint]
    parallel.restype = None
    return parallel, ctypes.cast(thread_number, ctypes.c_void_p).value or 0
