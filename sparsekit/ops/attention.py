"""Scaled dot-product attention on our CPU kernels, for inference."""

import functools
import struct
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from ..backends.source import runtime, warn_of_failure
from ..errors import KernelError
from ..kernels.cpu.attention import gemm, gemv
from ..kernels.cpu.attention.operands import Addresses, Sizes, scale_bits, scratch_for_keys
from ..kernels.cpu.frame import memory
from ..kernels.cpu.frame.blocks import ceil_div, round_up
from ..kernels.cpu.jit import compiler
from ..kernels.cpu.jit.target import PRECISIONS, host_target
from ..weights.matrix import dtype_name

DTYPES = torch.float32, torch.bfloat16, torch.float16
GRAIN, WIDEST = 16, 512  # of a head's width
FEWEST_FOR_PANELS = 4  # queries
THREAD_WORTH = 50_000  # multiply-adds
# With these, torch multiplies many queries in 16 bits, which our float32 sums could not match.
HAS_BFLOAT16 = any(map(host_target().has, ["avx512bf16", "amx-bf16", "bf16"]))

Attend = Callable[[int, int, int, int, int], None]  # takes the first five `Addresses`

_pack = struct.Struct(f"{len(Addresses._fields)}q").pack
_pack_sizes = struct.Struct(f"{len(Sizes._fields)}q").pack


def takes(q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None) -> bool:
    """Whether the kernels can do this, and should beat torch. It reads only shapes and types.

    Each of q, k and v is (batch, heads, length, width), and the mask is of booleans.
    """
    if not (q.is_cpu and k.is_cpu and v.is_cpu and q.ndim == 4 == k.ndim and k.shape == v.shape):
        return False
    (batch, heads, queries, width), (items, shared, keys, depth) = q.shape, k.shape
    if not (q.dtype in DTYPES and q.dtype == k.dtype == v.dtype and items == batch):
        return False
    if width != depth or width % GRAIN or width > WIDEST or not (q.numel() and k.numel()):
        return False
    if heads % shared or (HAS_BFLOAT16 and q.dtype == torch.bfloat16 and queries > 1):
        return False
    if mask is None:
        return True
    if not (mask.is_cpu and mask.dtype == torch.bool and mask.ndim == 4 and mask.shape[3] == keys):
        return False
    return all(n == 1 or n == own for n, own in zip(mask.shape[:3], q.shape[:3]))  # noqa: B905


def attend(
    q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None, scale: float, is_causal: bool, y: Tensor
) -> Tensor:
    """Fill a contiguous y of (batch, queries, heads, width), for operands that `takes` accepts.

    `is_causal` is only for a call with no mask.
    """
    strides = q.stride() + k.stride() + v.stride()
    if mask is not None:
        strides += mask.stride()
    hiding = None if mask is None else mask.shape
    kind = q.shape, k.shape, hiding, strides, q.dtype, scale, is_causal, torch.get_num_threads()
    if (run := _bound(*kind)) is None:
        settings: dict[str, Any] = {"is_causal": is_causal, "scale": scale, "enable_gqa": True}
        return y.copy_(F.scaled_dot_product_attention(q, k, v, mask, **settings).transpose(1, 2))
    at = 0 if mask is None else mask.data_ptr()
    run(q.data_ptr(), k.data_ptr(), v.data_ptr(), at, y.data_ptr())
    return y


@functools.lru_cache(64)
def _bound(
    q: torch.Size,
    k: torch.Size,
    mask: torch.Size | None,
    strides: tuple[int, ...],
    dtype: torch.dtype,
    scale: float,
    is_causal: bool,
    threads: int,
) -> Attend | None:
    """The launch for these shapes, or None if torch must do it."""
    if any(step != 1 for step in strides[3::4]):
        return None
    (batch, heads, queries, width), keys, target = q, k[2], runtime().target
    if queries < FEWEST_FOR_PANELS:
        recipe, grain, spare = gemv.attention_gemv, 1, gemv.spare_for(keys, width)
    else:
        recipe, grain, spare = (
            gemm.attention_gemm,
            gemm.grain(target),
            gemm.spare_for(target, width),
        )
    units = batch * heads * ceil_div(queries, grain)
    parts = max(min(threads, units, batch * heads * queries * keys * width // THREAD_WORTH), 1)
    stride = scratch_for_keys(keys) + round_up(spare, GRAIN)
    of_mask = [step * (n > 1) for n, step in zip(mask or (1, 1, 1), (*strides[12:], 0, 0, 0))]  # noqa: B905
    steps = *strides[0:3], *strides[4:7], *strides[8:11], *of_mask[:3]
    sizes = batch, heads, queries, keys, heads // k[1], is_causal, scale_bits(scale), stride
    try:
        kernel = compiler.load(recipe, target, PRECISIONS[dtype_name(dtype)], width)
    except KernelError as error:
        warn_of_failure(error)
        return None
    launch = runtime().threads.launcher(kernel, _pack_sizes(*sizes, *steps), parts, threads)

    def run(q: int, k: int, v: int, mask: int, y: int) -> None:
        scratch, _owner = memory.scratch(4 * parts * stride)
        launch(_pack(q, k, v, mask, y, scratch))

    return run
