"""Kernels on the gaps layout, which holds any pattern.

A slot is a value and its 4-bit distance from the column before. A step is eight slots for each of
a block's HEIGHT rows. Each row is cut into SHARES equal runs of steps, and a thread follows one run
from a stored first column. Its neighbours hold the next rows, so their loads of x fall in the same
few cache lines.

    values   int64 (steps, 2, HEIGHT): four 16-bit values to a word
             int64 (steps, 1, HEIGHT): eight codes to a word, each plus 128
    gaps     int32 (steps, HEIGHT)
    first    (blocks + 1): where each block's steps start
    starts   (blocks, SHARES, HEIGHT): the column before each run
    scales   float32 (blocks * HEIGHT), for int8

`first` is int32 and `starts` is uint16, unless the weight is so large that they need twice the
bits. Offsets into the values take the type of `first`.
"""

import triton
import triton.language as tl
from triton.language import constexpr, tensor

from .epilogue import load_scale_and_bias


@triton.jit
def _step(
    values: tensor,
    gaps: tensor,
    step: tensor,
    end: tensor,
    row: tensor,
    HEIGHT: constexpr,
    INT8: constexpr,
) -> tuple[tensor, tensor, tensor]:
    """Eight gaps, and two words of four values. Past the end, all are zero.

    With one 16-byte load, or with pointers moved to the block, ptxas issues these loads too late
    for them to be prefetched. That cost 5 to 10% on an H100.
    """
    live = step < end
    distances = tl.load(gaps + step * HEIGHT + row, live, 0, cache_modifier=".cg")  # L1 is for x
    if INT8:
        low = tl.load(values + step * HEIGHT + row, live, -0x7F7F7F7F7F7F7F80, cache_modifier=".cg")
        return distances, low, low >> 32
    else:
        low = tl.load(values + step * (2 * HEIGHT) + row, live, 0, cache_modifier=".cg")
        high = tl.load(values + step * (2 * HEIGHT) + HEIGHT + row, live, 0, cache_modifier=".cg")
        return distances, low, high


@triton.jit
def _value(word: tensor, j: constexpr, dtype: constexpr, INT8: constexpr) -> tensor:
    if INT8:  # The byte goes into the mantissa of 2**23, since converting an integer is slow.
        byte = ((word >> (8 * j)) & 255).to(tl.int32)
        return (byte | 0x4B000000).to(tl.float32, bitcast=True) - 8388736.0
    else:
        return (word >> (16 * j)).to(tl.int16).to(dtype, bitcast=True).to(tl.float32)


@triton.jit
def product(
    x: tensor,
    bias: tensor,
    y: tensor,
    has_bias: tensor,
    rows: tensor,
    values: tensor,
    gaps: tensor,
    first: tensor,
    starts: tensor,
    scales: tensor,
    n_out: tensor,
    n_in: tensor,
    ROWS: constexpr,
    HEIGHT: constexpr,
    SHARES: constexpr,
    INT8: constexpr,
) -> None:
    """Multiply one block by ROWS rows of x, which is 1 or 2. With 1, x has no other row."""
    block, top, bottom = tl.program_id(0), 0, 0
    if ROWS == 2:  # Passes over one block are launched together, so that they share it in L2.
        passes = tl.cdiv(rows, 2)
        block, top = block // passes, (block % passes * 2).to(tl.int64)
        bottom = tl.minimum(top + 1, rows - 1)
    lane, outputs = tl.arange(0, SHARES * HEIGHT), block * HEIGHT + tl.arange(0, HEIGHT)
    begin, end = tl.load(first + block), tl.load(first + block + 1)
    column = tl.load(starts + block.to(tl.int64) * (SHARES * HEIGHT) + lane).to(tl.uint32)
    scale, offset = load_scale_and_bias(scales, bias, has_bias, outputs, n_out, INT8)
    share = tl.cdiv(end - begin, SHARES)
    step = begin + lane // HEIGHT * share
    row, end = lane % HEIGHT, tl.minimum(end, step + share)
    x_top, x_bottom = x + top * n_in, x + bottom * n_in
    upper, lower = tl.zeros([SHARES * HEIGHT], tl.float32), tl.zeros([SHARES * HEIGHT], tl.float32)
    distances, low, high = _step(values, gaps, step, end, row, HEIGHT, INT8)
    for t in range(share):
        following = _step(values, gaps, step + t + 1, end, row, HEIGHT, INT8)
        for j in tl.static_range(8):
            column += ((distances >> (4 * j)) & 15).to(tl.uint32)
            value = _value(low if j < 4 else high, j % 4, y.dtype.element_ty, INT8)
            upper += value * tl.load(x_top + column).to(tl.float32)
            if ROWS == 2:
                lower += value * tl.load(x_bottom + column).to(tl.float32)
        distances, low, high = following
    sums = tl.sum(upper.reshape(SHARES, HEIGHT), 0)
    tl.store(y + top * n_out + outputs, sums * scale + offset, outputs < n_out)
    if ROWS == 2:
        sums = tl.sum(lower.reshape(SHARES, HEIGHT), 0)
        tl.store(y + bottom * n_out + outputs, sums * scale + offset, outputs < n_out)


@triton.jit
def unpack(
    dense: tensor,
    pitch: tensor,
    values: tensor,
    gaps: tensor,
    first: tensor,
    starts: tensor,
    scales: tensor,
    n_out: tensor,
    n_in: tensor,
    HEIGHT: constexpr,
    SHARES: constexpr,
    INT8: constexpr,
) -> None:
    """Write one share of a block into `dense`, which must hold zeros."""
    block, part = (tl.program_id(0) // SHARES).to(tl.int64), tl.program_id(0) % SHARES
    row, slot = tl.arange(0, HEIGHT)[:, None], tl.arange(0, 32)[None, :]
    begin = tl.load(first + block).to(tl.int64)
    steps = (tl.load(first + block + 1) - begin).to(tl.int32)
    share = tl.cdiv(steps, SHARES)
    end = tl.minimum(steps, (part + 1) * share)
    column = tl.load(starts + (block * SHARES + part) * HEIGHT + row).to(tl.int32)
    gaps += begin * HEIGHT
    if INT8:
        codes = (values + begin * HEIGHT).to(tl.pointer_type(tl.uint8))
        scale = tl.load(scales + block * HEIGHT + row)
    else:
        halves = (values + begin * (2 * HEIGHT)).to(tl.pointer_type(tl.int16))
    for start in range(part * share, end, 4):
        step = start + slot // 8
        distances = (tl.load(gaps + step * HEIGHT + row, step < end, 0) >> 4 * (slot % 8)) & 15
        if INT8:
            # Triton 3.6 compiles a masked load of bytes wrongly if `other` has its top bit set.
            code = tl.load(codes + (step * HEIGHT + row) * 8 + slot % 8, step < end, 0)
            bits = tl.where(step < end, code.to(tl.int32) - 128, 0)
            value = (bits.to(tl.float32) * scale).to(dense.dtype.element_ty)
        else:
            word = (2 * step + slot % 8 // 4) * HEIGHT + row
            bits = tl.load(halves + word * 4 + slot % 4, step < end, 0)
            value = bits.to(dense.dtype.element_ty, bitcast=True)
        at = (block * HEIGHT + row) * pitch + column + tl.cumsum(distances, 1)
        tl.store(dense + at.ravel(), value.ravel(), bits.ravel() != 0)  # flat: a warp takes one row
        column += tl.sum(distances, 1)[:, None]
