"""Compile variants of the Triton kernels, and launch them.

`kernel[grid](...)` would pick a variant from its arguments at each call, which doubles the host's
time and could pick one that was never tried. So each variant is named here, and compiled once.
"""

import functools
import importlib
import importlib.util
import os
import shutil
from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ...host import machine
from ...host.devices import Gpu

ALIGNED = ":16"  # ends the type of a pointer or a number that is always a multiple of 16
POINTERS = {torch.bfloat16: "*bf16", torch.float16: "*fp16", torch.float32: "*fp32"}

Launch = Callable[..., None]

_compiled: dict[tuple["Variant", torch.device], Any] = {}


class Variant(NamedTuple):
    """One kernel, with all that its machine code depends on."""

    module: str  # in `kernels.gpu`
    function: str
    types: tuple[str, ...]  # of its first arguments
    constants: tuple[int, ...]  # the values of the rest
    warps: int
    registers: int | None = None  # the most for a thread

    @property
    def kernel(self) -> Any:
        module = importlib.import_module(f"...kernels.gpu.{self.module}", __package__)
        return getattr(module, self.function)


def unsupported(gpu: Gpu) -> str | None:
    """Why these kernels cannot run on this GPU, whatever the weight."""
    if gpu.is_rocm:
        return "its layouts are for NVIDIA's GPUs"
    if gpu.capability < (8, 0):
        major, minor = gpu.capability
        return f"needs compute capability 8.0, and {gpu.name} has {major}.{minor}"
    return _missing_tool()


@functools.cache
def _missing_tool() -> str | None:
    if importlib.util.find_spec("triton") is None:
        return "needs Triton, which is not installed; torch's CUDA builds for Linux bring it"
    if not (os.environ.get("CC") or shutil.which("gcc") or shutil.which("clang")):
        return "Triton needs a C compiler, and there is no gcc or clang; install one, or set CC"
    return None


def compile_for(variant: Variant, capability: tuple[int, int]) -> Any:
    """Triton's compiled kernel. That needs no GPU, and Triton keeps it on disk."""
    import triton
    from triton.backends.compiler import GPUTarget

    names, count = variant.kernel.arg_names, len(variant.types)
    types = [each.removesuffix(ALIGNED) for each in variant.types]
    source = triton.compiler.ASTSource(
        variant.kernel,
        dict(zip(names, types + ["constexpr"] * len(variant.constants), strict=True)),
        dict(zip(names[count:], variant.constants, strict=True)),
        {(i,): [["tt.divisibility", 16]] for i in range(count) if types[i] != variant.types[i]},
    )
    target = GPUTarget("cuda", 10 * capability[0] + capability[1], 32)
    options = {"num_warps": variant.warps, "num_stages": 1, "maxnreg": variant.registers}
    return triton.compile(source, target, options)


def load(variants: Iterable[Variant], device: torch.device) -> None:
    """Compile those that this process has not, side by side."""
    wanted = [each for each in dict.fromkeys(variants) if (each, device) not in _compiled]
    for each in wanted:
        each.kernel.cache_key  # noqa: B018 (Triton works it out lazily, and not safely on threads)
    capability = torch.cuda.get_device_capability(device)
    with ThreadPoolExecutor(machine.cpu_count(), initializer=machine.unbind_thread) as pool:
        made = pool.map(functools.partial(compile_for, capability=capability), wanted)
        _compiled.update({(each, device): own for each, own in zip(wanted, made, strict=True)})


def bind(variant: Variant, device: torch.device, programs: int, *last: Tensor | int) -> Launch:
    """A function that takes a loaded variant's first arguments, and queues it on torch's stream.

    `last` are the arguments that never change. The caller keeps those tensors alive.
    """
    with torch.cuda.device(device):
        launch = _compiled[variant, device][programs, 1, 1]
    # The launcher would ask the driver about each tensor, and takes an address on trust.
    rest = (
        *(each.data_ptr() if isinstance(each, Tensor) else each for each in last),
        *variant.constants,
    )
    index, current_device = device.index, torch.cuda.current_device

    def run(*first: int) -> None:
        if current_device() == index:
            launch(*first, *rest)
        else:
            with torch.cuda.device(index):
                launch(*first, *rest)

    return run
