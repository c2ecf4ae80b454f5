"""Facts about a GPU that refusals and profiles depend on."""

import contextlib
import functools
import sys
from dataclasses import dataclass
from typing import Any

import torch

from ..errors import InvalidValueError, UnsupportedError


@dataclass(frozen=True)
class Gpu:
    name: str
    capability: tuple[int, int]
    l2: int  # bytes
    runtime: str  # such as "CUDA 13.0" or "ROCm 7.1"
    system: str  # as `sys.platform` has it
    has_cusparselt: bool
    allows_tf32: bool = False  # torch is set to multiply float32 on its tensor cores
    processors: int = 132  # streaming multiprocessors

    @property
    def is_rocm(self) -> bool:
        return self.runtime.startswith("ROCm")

    @property
    def label(self) -> str:
        """Its name in a profile. Like cards share it, wherever they are plugged in."""
        return f"{self.name}, {self.runtime}"

    def label_for(self, format_name: str) -> str:
        """Its name for one format's prices. TF32 makes dense float32 several times as fast."""
        return (
            f"{self.label}, TF32" if self.allows_tf32 and format_name == "float32" else self.label
        )


def gpu(device: torch.device) -> Gpu | None:
    """Describe a CUDA device. None for the CPU, and for accelerators that only run `F.linear`."""
    if device.type != "cuda":
        return None
    return _described(resolved(device).index, torch.backends.cuda.matmul.fp32_precision == "tf32")


@functools.cache
def _described(index: int, asks_for_tf32: bool) -> Gpu:
    facts, hip = torch.cuda.get_device_properties(index), torch.version.hip
    return Gpu(
        facts.name,
        (facts.major, facts.minor),
        facts.L2_cache_size,
        f"ROCm {'.'.join(hip.split('.')[:2])}" if hip else f"CUDA {torch.version.cuda}",
        sys.platform,
        torch.backends.cusparselt.is_available(),
        allows_tf32=asks_for_tf32 and facts.major >= 8,
        processors=facts.multi_processor_count,
    )


def gpus() -> list[torch.device]:
    return [] if absence() else [torch.device("cuda", i) for i in range(torch.cuda.device_count())]


@functools.cache
def absence() -> str | None:
    """Why there is no GPU to use, if there is none."""
    if not torch.backends.cuda.is_built():
        return "this build of torch has no CUDA"
    return None if torch.cuda.is_available() else "torch finds no CUDA device"


def refusal(device: torch.device) -> str:
    """The refusal of a GPU's backend to take a weight that is not on a GPU."""
    return f"needs a CUDA GPU, and {absence() or f'this is {device}'}"


def resolved(device: torch.device) -> torch.device:
    is_vague = device.type == "cuda" and device.index is None
    return torch.device("cuda", torch.cuda.current_device()) if is_vague else device


def checked(device: Any) -> torch.device:
    """The device that a user named, if it is the CPU or a GPU that is there; otherwise an error."""
    try:
        named = torch.device(device)
    except (RuntimeError, TypeError):
        raise InvalidValueError(f"device is {device!r}; give 'cpu', 'cuda' or 'cuda:N'") from None
    if named.type == "cpu":
        return torch.device("cpu")
    if named.type != "cuda":
        why = "only the CPU and CUDA have a choice of backends"
    elif not (why := absence() or "") and resolved(named) not in gpus():
        why = f"the last GPU is {gpus()[-1]}"
    if why:
        raise UnsupportedError(f"cannot use the device {str(device)!r}: {why}")
    return resolved(named)


def current(device: torch.device) -> contextlib.AbstractContextManager[Any]:
    """A context in which this GPU is the current one.

    The 2:4 libraries run on whichever GPU is current, wherever their operands are.
    """
    return torch.cuda.device(device) if device.type == "cuda" else contextlib.nullcontext()


def wait(device: torch.device) -> None:
    """Wait for the work that is queued on this thread's stream."""
    if device.type == "cuda":
        torch.cuda.current_stream(device).synchronize()


def is_capturing(device: torch.device) -> bool:
    """Whether a CUDA graph is being recorded, during which nothing may wait for the device."""
    return device.type == "cuda" and torch.cuda.is_current_stream_capturing()
