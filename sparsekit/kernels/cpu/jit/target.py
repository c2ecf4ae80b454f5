"""The instruction set and number format that a kernel is compiled for."""

import functools
from dataclasses import dataclass, replace

import llvmlite.binding as llvm
import numpy as np
from numba.core import codegen, config

from ....host.concurrency import cached_property
from ....weights.formats import FLOAT_FORMATS


@dataclass(frozen=True)
class Target:
    """A machine, as LLVM names it."""

    triple: str
    cpu: str
    features: str
    is_emulated: bool = False  # its own instructions are spelled out, so that any host can test it

    def has(self, *features: str) -> bool:
        return {f"+{feature}" for feature in features} <= set(self.features.split(","))

    @cached_property
    def is_arm(self) -> bool:
        return self.triple.startswith(("aarch64", "arm64"))

    @cached_property
    def name(self) -> str:
        """Which of the vector layer's three paths this machine takes."""
        if self.has("avx512f", "avx512bw", "avx512dq", "avx512vl"):
            return "avx512"
        return "avx2" if self.has("avx2", "fma") else "portable"

    @cached_property
    def vector_bytes(self) -> int:
        return {"avx512": 64, "avx2": 32, "portable": 16}[self.name]

    @cached_property
    def registers(self) -> int:
        return 32 if self.name == "avx512" or self.is_arm else 16


@functools.cache
def host_target() -> Target:
    """What numba compiles for: this CPU, unless NUMBA_CPU_NAME or NUMBA_CPU_FEATURES say less."""
    cpu, features = config.CPU_NAME, config.CPU_FEATURES
    target = Target(
        llvm.get_process_triple(),
        llvm.get_host_cpu_name() if cpu is None else cpu,
        codegen.get_host_cpu_features() if features is None else features,
    )
    if target.is_arm and features is None and _system_has_sdot():
        return replace(target, features=f"{target.features},+dotprod".lstrip(","))
    return target


def _system_has_sdot() -> bool:
    """LLVM leaves this instruction out of an Arm host's features, so NumPy is asked."""
    extensions = np.show_config("dicts")["SIMD Extensions"]
    return "ASIMDDP" in [*extensions.get("baseline", ()), *extensions.get("found", ())]


@dataclass(frozen=True)
class Precision:
    """A floating-point format. Kernels hold 16-bit values as uint16 and sum them in float32."""

    name: str
    itemsize: int

    @cached_property
    def bits(self) -> np.dtype:
        """The unsigned integer type that carries a value unchanged."""
        return np.dtype(f"u{self.itemsize}")

    @cached_property
    def summed(self) -> np.dtype:
        return np.dtype(np.float64 if self.itemsize == 8 else np.float32)

    @cached_property
    def stored(self) -> np.dtype:
        return self.bits if self.itemsize == 2 else self.summed


PRECISIONS = {each.name: Precision(each.name, each.value_bytes) for each in FLOAT_FORMATS}


def lanes_of(target: Target, precision: Precision) -> int:
    """How many sums one vector register holds."""
    return target.vector_bytes // precision.summed.itemsize
