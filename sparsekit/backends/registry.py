"""The one list of backends. Planning, calibration, reports and tests all read it."""

import difflib

import torch

from ..errors import InvalidValueError
from ..host import devices
from ..migrations import successor
from ..weights.formats import Format
from ..weights.matrix import format_of, operand_dtype
from ..weights.structure import imagined
from .contract import Backend, Problem
from .cpu.bitmask import BitmaskGemm, BitmaskGemv
from .cpu.csr import NumbaCsr
from .cpu.dense import DenseSimd
from .cpu.int8 import Int8Quads, Int8Windows
from .cpu.lists import DEEP, MIDDLE, SHALLOW, ListsBlocked, ListsGemm, ListsGemv, ListsTiled
from .cpu.onednn import DensePacked
from .cpu.pairs import PairsGemm, PairsGemv, PairsTiled
from .cpu.slices import NumbaSlices
from .cuda.csr import TritonCsr
from .cuda.cusparselt import Cusparselt
from .cuda.cutlass import Cutlass
from .cuda.fragments import DENSE_CODES, PAIRS, Fragments
from .cuda.gaps import GAPS, Gaps
from .cuda.triton_base import Unpacking
from .dense import Dense
from .torch_csr import TorchCsr

CPU = torch.device("cpu")
FAMILIES = (
    "numba",
    "triton",
)  # as `backend`, each stands for the best of our own kernels of that kind
DENSE = Dense()
DENSE_SIMD = DenseSimd()
NUMBA_CSR, TORCH_CSR = NumbaCsr(), TorchCsr()
DENSE_INT8 = Int8Quads(keeps_zeros=True)

BACKENDS: dict[str, Backend] = {
    backend.name: backend
    for backend in [
        DENSE,
        DensePacked(),
        TORCH_CSR,
        Cutlass(),
        Cusparselt(),
        BitmaskGemv(),
        BitmaskGemm(),
        *(
            family(layout)
            for family in (ListsGemv, ListsGemm)
            for layout in (SHALLOW, MIDDLE, DEEP)
        ),
        ListsTiled(),
        ListsBlocked(MIDDLE),
        PairsGemv(),
        PairsGemm(),
        PairsTiled(),
        NUMBA_CSR,
        NumbaSlices(),
        DENSE_SIMD,
        DENSE_INT8,
        Int8Quads(keeps_zeros=False),
        Int8Windows(is_wide=False),
        Int8Windows(is_wide=True),
        Gaps(GAPS),
        Fragments(PAIRS),
        Fragments(DENSE_CODES),
        *map(Unpacking, (GAPS, PAIRS, DENSE_CODES)),
        TritonCsr(),
    ]
}


def backend_names() -> list[str]:
    """Every backend's name, usable on this machine or not."""
    return list(BACKENDS)


def dense_int8(problem: Problem) -> list[Backend]:
    """The backends for int8 codes that are held with their zeros, on the problem's device."""
    layout = DENSE_CODES if problem.gpu else DENSE_INT8.layout
    return [each for each in BACKENDS.values() if each.layout is layout]


def unavailable(name: str, kind: Format | torch.dtype, device: torch.device = CPU) -> str | None:
    """Why a backend cannot run a format or dtype on a device, even on a weight that suits it."""
    suiting = imagined((256, 256), 0.5, is_2_4=True, block=(4, 2))
    format = kind if isinstance(kind, Format) else format_of(kind)
    dtype = operand_dtype(format, on_gpu=devices.gpu(device) is not None)
    return BACKENDS[name].refusal(Problem.here(suiting, dtype, device, 0, format))


def requested(name: str | None) -> list[Backend]:
    """The backends that the `backend` option allows."""
    if name is None:
        return list(BACKENDS.values())
    if name in FAMILIES:
        return [backend for backend in BACKENDS.values() if backend.name.startswith(f"{name}_")]
    if isinstance(name, str) and name in BACKENDS:
        return [BACKENDS[name]]
    known = [*FAMILIES, *BACKENDS]
    close = [new] if (new := successor(name)) else difflib.get_close_matches(str(name), known, 1)
    near = "".join(f" Did you mean {m!r}?" for m in close)
    raise InvalidValueError(f"unknown backend {name!r}.{near} Choose from: {', '.join(known)}")
