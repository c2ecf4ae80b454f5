"""Tools for staying whole through a fork, another thread, or Ctrl-C."""

import os
import threading
import weakref
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING, Any, Generic, TypeVar

Result = TypeVar("Result")

_FORKED_WITHOUT_EXEC = 0x40  # Linux's PF_FORKNOEXEC, in the ninth field of /proc/self/stat

_locks: "weakref.WeakSet[Lock]" = weakref.WeakSet()


def at_fork(**handlers: Callable[[], object]) -> None:
    """`os.register_at_fork`, on the systems that can fork."""
    if hasattr(os, "register_at_fork"):
        os.register_at_fork(**handlers)


def may_have_inherited(library: str) -> bool:
    """Whether this process is a fork of one that has the library loaded. Only Linux tells."""
    try:
        flags = int(Path("/proc/self/stat").read_bytes().rpartition(b")")[2].split()[6])
        if not flags & _FORKED_WITHOUT_EXEC:
            return False
        return (
            os.fsencode(os.path.realpath(library))
            in Path(f"/proc/{os.getppid()}/maps").read_bytes()
        )
    except OSError:
        return False


class Lock:
    """A reentrant lock that is free in a forked child. Use it as `with lock.current:`.

    The thread that held it does not exist in the child, so what it guards must be usable at every
    step. `current` is the built-in lock itself, which Ctrl-C cannot leave held.
    """

    def __init__(self) -> None:
        self.current = threading.RLock()
        _locks.add(self)


def _free_locks() -> None:
    for lock in _locks:
        lock.current = threading.RLock()


at_fork(after_in_child=_free_locks)


class cached_property(Generic[Result]):
    """`functools.cached_property`, without the lock that Python 3.11's holds while it computes."""

    def __init__(self, compute: Callable[[Any], Result]) -> None:
        self._compute, self.__doc__ = compute, compute.__doc__

    def __get__(self, instance: Any, owner: type | None = None) -> Result:
        if instance is None:
            return self  # type: ignore[return-value]
        return vars(instance).setdefault(self._compute.__name__, self._compute(instance))

    if TYPE_CHECKING:  # at run time, an assignment goes straight to the instance

        def __set__(self, instance: Any, value: Result) -> None: ...


def in_new_thread(function: Callable[[], Result]) -> Result:
    """Call a function on a thread of its own, and wait for it.

    Ctrl-C then ends the wait and not the function. The thread also starts with none of the
    caller's torch modes, and with no OpenMP team that a fork may have left without its threads.
    """
    results: list[Result] = []
    errors: list[BaseException] = []
    done = threading.Lock()

    def run() -> None:
        try:
            results.append(function())
        except BaseException as error:
            errors.append(error)
        finally:
            done.release()

    done.acquire()
    try:
        threading.Thread(target=run, name="sparsekit").start()
    except RuntimeError:  # the interpreter is exiting, or may start no more threads
        return function()
    done.acquire()
    if errors:
        raise errors.pop()
    return results[0]


def complete(step: Callable[[], object]) -> None:
    """Run `step` to its end, and only then raise a Ctrl-C that came meanwhile.

    An interrupted step is run again from its start, so it must be safe to repeat.
    """
    interruption = None
    while True:
        try:
            step()
            break
        except (KeyboardInterrupt, SystemExit) as error:  # the second, from a signal's handler
            interruption = error
    if interruption is not None:
        raise interruption
