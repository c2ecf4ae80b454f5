"""Run a kernel on several threads."""

import contextlib
import ctypes
import os
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor, wait

from .compiler import Kernel
from .job import team_words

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

    def launcher(
        self, kernel: Kernel, last: bytes, parts: int, team: int
    ) -> Callable[[bytes], None]:
        """A function that runs the job whose arguments are its own and then `last`, in `parts`.

        Its argument must not be empty: threads count in the job, so each must be a new object.

        OpenMP ends the threads that a smaller team leaves out, so the team keeps its usual size,
        `team`, and its spare threads do nothing.
        """
        run, by_ticket = kernel.run, last + team_words(parts)
        if parts == 1:
            return lambda first: run(first + by_ticket)
        if self._openmp is None:
            return lambda first: self._run_in_pool(kernel, first + by_ticket, parts)
        parallel, thread_number = self._openmp
        address, by_number = (
            ctypes.c_void_p(kernel.address),
            last + team_words(parts, thread_number),
        )

        def launch(first: bytes) -> None:
            if self._openmp is None:  # forked since
                self._run_in_pool(kernel, first + by_ticket, parts)
            else:
                parallel(address, first + by_number, team, 0)

        return launch

    def _run_in_pool(self, kernel: Kernel, job: bytes, parts: int) -> None:
        started = []
        try:
            # The pool closes as the interpreter exits; this thread then takes every unit itself.
            with contextlib.suppress(RuntimeError):
                for _ in range(parts - 1):
                    started.append(self._pool.submit(kernel.run, job))
            kernel.run(job)
            wait(started)
        except BaseException:
            wait(started)  # after Ctrl-C the buffers must outlive the threads that use them
            raise

    def _leave_parents_threads(self) -> None:
        """A forked child has none of them, and would wait for ever on its parent's OpenMP team."""
        self._openmp = None
        self._pool = ThreadPoolExecutor(_MOST_HELPERS, "sparsekit")


def _find_openmp(library: str) -> tuple[Callable[..., None], int] | None:
    try:
        handle = ctypes.CDLL(library)  # a lookup through it searches its dependencies too
        parallel, thread_number = handle.GOMP_parallel, handle.omp_get_thread_num
    except (OSError, AttributeError):
        return None
    parallel.restype = None  # void GOMP_parallel(void (*)(void *), void *, unsigned, unsigned)
    return parallel, ctypes.cast(thread_number, ctypes.c_void_p).value or 0
