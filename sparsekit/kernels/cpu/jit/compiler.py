"""Compile a kernel on first use, keep its machine code on disk, and load it.

numba's own cache misses on closures, does not notice an edited helper and raises on a damaged
file, so the object code is stored here instead: named by all that it depends on, and checksummed.
"""

import contextlib
import ctypes
import functools
import hashlib
import logging
import time
from collections.abc import Callable, Hashable
from pathlib import Path
from typing import Any

import llvmlite
import llvmlite.binding as llvm
import numba
from numba.core.compiler_lock import global_compiler_lock

from ....errors import KernelError
from ....host import disk
from ....host.concurrency import at_fork, in_new_thread
from .lowering import ENTRY, lowered
from .target import Target, host_target

Recipe = Callable[..., Callable[[Any], None]]
"""Takes a target and further settings, and returns the Python source function of a kernel."""

_log = logging.getLogger("sparsekit")
_loaded: dict[Hashable, "Kernel"] = {}
_failures: dict[Hashable, str] = {}
_load_times: list[float] = []
_announced = False


class Kernel:
    """Machine code in memory. `run(job)` does one part of a job, without the GIL."""

    def __init__(self, code: bytes, target: Target) -> None:
        self._engine = llvm.create_mcjit_compiler(llvm.parse_assembly(""), _machine(target))
        self._engine.add_object_file(llvm.ObjectFileRef.from_data(code))
        self._engine.finalize_object()
        self.address: int = self._engine.get_function_address(ENTRY)
        if not self.address:
            raise KernelError("its machine code has no entry point")
        self.run = ctypes.CFUNCTYPE(None)(self.address)  # takes bytes; declaring that is slower


def load(recipe: Recipe, target: Target, *settings: Hashable) -> Kernel:
    """Return the kernel `recipe(target, *settings)`: from memory, from disk, or compiled now.

    If it cannot be compiled, this raises `KernelError`, and later calls do so at once.
    """
    key = (recipe, target, settings)
    if key not in _loaded and key not in _failures:
        # Ctrl-C in the middle of numba could leave its registries half filled for good.
        in_new_thread(lambda: _build(recipe, target, settings))
    if key not in _loaded:
        raise KernelError(f"a kernel could not be compiled ({_failures[key]})")
    return _loaded[key]


def _build(recipe: Recipe, target: Target, settings: tuple[Hashable, ...]) -> None:
    key = (recipe, target, settings)
    with global_compiler_lock:
        if key in _loaded or key in _failures:
            return
        start = time.perf_counter()
        try:
            _loaded[key] = Kernel(_object_code(recipe, target, settings), target)
        except Exception as error:  # numba and LLVM raise errors of many kinds
            _log.debug("sparsekit: compiling %s failed", recipe.__name__, exc_info=True)
            first_line = str(error).strip().partition("\n")[0]
            _failures[key] = f"{type(error).__name__}: {first_line}"
        _load_times.append(time.perf_counter() - start)


def working_clock() -> float:
    """A clock, in seconds, that stands still while a kernel is compiled or loaded."""
    return time.perf_counter() - sum(_load_times)


def assembly(recipe: Recipe, target: Target, *settings: Hashable) -> str:
    """The kernel's assembly, for reading."""
    return _machine(target).emit_assembly(_module(recipe, target, settings))


def _object_code(recipe: Recipe, target: Target, settings: tuple[Hashable, ...]) -> bytes:
    identity = repr((_toolchain(), recipe.__module__, recipe.__name__, target, settings)).encode()
    name = f"{recipe.__name__}-{hashlib.sha256(identity).hexdigest()[:24]}.kernel"
    folder = disk.cache_folder()
    if folder is not None:
        with contextlib.suppress(OSError):
            content = disk.read_trusted(folder / "kernels" / name)
            if content == _sealed(identity, code := content[hashlib.sha256().digest_size :]):
                return code
    _announce(folder)
    code = _machine(target).emit_object(_module(recipe, target, settings))
    if folder is not None:
        with contextlib.suppress(OSError):  # nowhere to write costs only time
            disk.write_atomically(folder / "kernels" / name, _sealed(identity, code))
    return code


def _sealed(identity: bytes, code: bytes) -> bytes:
    return hashlib.sha256(identity + code).digest() + code


def _announce(folder: Path | None) -> None:
    global _announced
    if not _announced:
        _announced = True
        kept = "the cache is off" if folder is None else f"they are kept in {folder}"
        _log.warning("sparsekit: compiling kernels for this CPU, which takes a moment; %s", kept)


def _module(recipe: Recipe, target: Target, settings: tuple[Hashable, ...]) -> llvm.ModuleRef:
    """The kernel's code, optimised for the target. No kernel raises, so numba's error path goes."""
    module, machine = lowered(recipe(target, *settings)), _machine(target)
    module.triple, module.data_layout = machine.triple, str(machine.target_data)
    passes = llvm.create_pass_builder(machine, llvm.create_pipeline_tuning_options(speed_level=3))
    passes.getModulePassManager().run(module, passes)
    return module


def _machine(target: Target) -> llvm.TargetMachine:
    if target.is_emulated:
        target = host_target()
    llvm.initialize_native_target()
    llvm.initialize_native_asmprinter()
    llvm.initialize_native_asmparser()
    # LLVM would clear a register before each popcnt; `bitmask_gemv` is 5% faster without.
    tuning = "-false-deps-popcnt" if target.name != "portable" else ""
    features = ",".join(filter(None, [target.features, tuning]))
    return llvm.Target.from_triple(target.triple).create_target_machine(
        target.cpu, features, opt=3, codemodel="jitdefault", jit=True
    )


@functools.cache
def _toolchain() -> str:
    sources = hashlib.sha256()
    for path in sorted(Path(__file__).parents[1].rglob("*.py")):
        sources.update(path.read_bytes())
    return f"{sources.hexdigest()} {numba.__version__} {llvmlite.__version__} {numba.config.OPT}"


# A fork waits for a compilation to end. A child could not use a compiler that was left in mid-step.
at_fork(
    before=global_compiler_lock.acquire,
    after_in_parent=global_compiler_lock.release,
    after_in_child=global_compiler_lock.release,
)
