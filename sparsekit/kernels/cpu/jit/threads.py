"""Run a kernel on several threads."""

import ctypes
import os
import queue
import threading
from collections.abc import Callable
from typing import Any

from ....host import machine
from ....host.concurrency import at_fork, complete, may_have_inherited
from . import openmp
from .compiler import Kernel
from .job import team_words

_IMPORTED_BY = os.getpid()


class _Caller(threading.local):
    # NumPy's BLAS has threads of its own, which spin after each call just as OpenMP's do, and each
    # team would wait for cores that the other holds. Python threads sleep, and are not waited for.
    uses_numpy = False


caller = _Caller()


class Threads:
    """Borrows the OpenMP team of a loaded library, or else uses Python threads.

    Sharing torch's team matters: its threads spin for a while after each torch operation, and
    would compete with any others. numba's own threading layers reset torch's thread count, and
    either abort on concurrent calls or kill forked children.

    A forked child has none of its parent's threads, and would wait for ever on that OpenMP team.
    So it uses Python threads, whether it was forked before this object was made or after.
    """

    def __init__(self, library: str | None = None) -> None:
        self._openmp, self._helpers = None, _Helpers()
        self.is_forked = os.getpid() != _IMPORTED_BY or bool(
            library and may_have_inherited(library)
        )
        if library and not self.is_forked:
            self._openmp = openmp.find(library)
        at_fork(after_in_child=self._leave_parents_threads)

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
            return lambda first: self._helpers.run(kernel, first + by_ticket, parts)
        parallel, thread_number = self._openmp
        address = ctypes.c_void_p(kernel.address)
        by_number = last + team_words(parts, thread_number)

        def launch(first: bytes) -> None:
            if self._openmp is None or caller.uses_numpy:  # the first, if it has forked since
                self._helpers.run(kernel, first + by_ticket, parts)
            else:
                parallel(address, first + by_number, team, 0)

        return launch

    def _leave_parents_threads(self) -> None:
        self._openmp, self._helpers, self.is_forked = None, _Helpers(), True


class _Helpers:
    """Python threads that join in a job. The caller does whatever they have not reached.

    A helper holds a lock, its *turn*, while it works. The caller takes every turn before it
    returns, even after Ctrl-C, so a helper has then finished or will never start. That matters,
    since the job's buffers are about to be freed.
    """

    def __init__(self) -> None:
        self._offers: queue.SimpleQueue[tuple[Kernel, bytes, Any]] = queue.SimpleQueue()
        self._started = 0

    def run(self, kernel: Kernel, job: bytes, parts: int) -> None:
        self._start(parts - 1)
        turns = [threading.RLock() for _ in range(min(parts - 1, self._started))]

        def take_turns() -> None:
            for turn in turns:
                turn.acquire()

        try:
            for turn in turns:
                self._offers.put((kernel, job, turn))
            kernel.run(job)
            take_turns()
        except BaseException:
            complete(take_turns)
            raise

    def _start(self, count: int) -> None:
        while self._started < count:
            try:
                threading.Thread(target=self._serve, name="sparsekit", daemon=True).start()
            except RuntimeError:  # the interpreter is exiting, or may start no more threads
                return
            self._started += 1

    def _serve(self) -> None:
        machine.unbind_thread()
        while True:
            kernel, job, turn = self._offers.get()
            if turn.acquire(blocking=False):
                kernel.run(job)
                turn.release()
