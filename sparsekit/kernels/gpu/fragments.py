"""Kernels on the fragments layout, which feeds tensor cores a 2:4 weight or dense int8 codes.

A block is 32 weight rows. At each step, four warps share TILES tiles of 32 x 32, as the
batches of a three-dimensional dot. Values are stored in the order in which the threads' matrix
registers want them, so the reshapes below move nothing: thread `4 * r + c` of a tile holds columns
`8 * c` to `8 * c + 7` of the tile's rows `r`, `r + 8`, `r + 16` and `r + 24`.

    values   (blocks, steps, loads, TILES * 32, 16 bytes)
    places   int32 (blocks, steps, TILES * 32), for 2:4
    scales   float32 (blocks * 32), for int8

In 2:4, a group of four columns is two values and three bits. For a thread's group `g`, bits `g`
and `g + 16` say that the first value is in column 0 and that the second is in column 1. Otherwise
they are in columns 2 and 3, or if bit `g + 8` is set, in columns 3 and 2.

Pointers are moved to the block in 64 bits, so the loops can index in 32.
"""

import triton
import triton.language as tl
from triton.language import constexpr, tensor

from .epilogue import load_scale_and_bias


@triton.jit
def _two_loads(pointer: tensor, TILES: constexpr, EACH: constexpr) -> tensor:
    """Twice 16 bytes for each thread. Flat offsets would be laid out as x's are, and be moved."""
    width: constexpr = TILES * 32 * EACH
    offsets = tl.arange(0, 2)[:, None] * width + tl.arange(0, width)[None, :]
    loaded = tl.load(pointer + offsets, cache_modifier=".cg")
    return loaded.reshape(2, TILES * 32, EACH).permute(1, 0, 2).reshape(TILES * 32, 2 * EACH)


@triton.jit
def _at_step(
    values: tensor,
    places: tensor,
    step: tensor,
    TILES: constexpr,
    PAIRS: constexpr,
    INT8: constexpr,
) -> tuple[tensor, tensor]:
    """The two pointers, moved on by so many steps. 16-bit pairs are addressed as int32."""
    each: constexpr = (16 if INT8 else 8) if PAIRS else 32
    return values + step * (TILES * 32 * each), places + step * (TILES * 32)


@triton.jit
def _expanded(
    values: tensor,
    places: tensor,
    dtype: constexpr,
    TILES: constexpr,
    PAIRS: constexpr,
    INT8: constexpr,
) -> tensor:
    """One step's weights with their zeros, 32 for each thread. Codes are not scaled."""
    if PAIRS:
        word = tl.load(places + tl.arange(0, TILES * 32), cache_modifier=".cg")
        bits = (word[:, None] >> tl.arange(0, 8)[None, :]).to(tl.uint32)
        if INT8:
            # Loading bytes would make Triton choose a layout for x that is slow at 16 rows.
            at = values.to(tl.pointer_type(tl.int32)) + tl.arange(0, TILES * 32 * 4)
            four = tl.load(at, cache_modifier=".cg")
            even = tl.join(four.to(tl.int8), (four >> 16).to(tl.int8))
            codes = tl.join(even, tl.join((four >> 8).to(tl.int8), (four >> 24).to(tl.int8)))
            a, b = codes.to(dtype).to(tl.uint16, bitcast=True).reshape(TILES * 32, 8, 2).split()
            pair = a.to(tl.uint32) | (b.to(tl.uint32) << 16)
        else:
            pair = _two_loads(values, TILES, 4).to(tl.uint32)
        left = pair & ((bits & 0x10001) * 0xFFFF)
        rest, turn = pair ^ left, (bits >> 4) & 16
        words = tl.join(left, (rest << turn) | (rest >> ((32 - turn) & 31)))
        return tl.join(words.to(tl.int16), (words >> 16).to(tl.int16)).to(dtype, bitcast=True)
    else:
        return _two_loads(values, TILES, 16).to(dtype)


@triton.jit
def _sum_of_tiles(total: tensor, TILES: constexpr, ROWS: constexpr) -> tensor:
    """The sums as (ROWS, 32). `split` passes them through shared memory once, and `sum` thrice."""
    by_warp = tl.sum(total.reshape(TILES // 4, 4, 32, ROWS), 0)
    even, odd = by_warp.permute(2, 1, 0).reshape(ROWS, 32, 2, 2).split()
    first, third = even.split()
    second, fourth = odd.split()
    return (first + third) + (second + fourth)


@triton.jit
def product(
    x: tensor,
    bias: tensor,
    y: tensor,
    has_bias: tensor,
    rows: tensor,
    pitch: tensor,
    values: tensor,
    places: tensor,
    scales: tensor,
    n_out: tensor,
    n_in: tensor,
    ROWS: constexpr,
    STAGES: constexpr,
    TILES: constexpr,
    PAIRS: constexpr,
    INT8: constexpr,
) -> None:
    """Multiply one block by ROWS rows of x, which are filled out with zeros to `pitch` columns."""
    block, top = tl.program_id(0).to(tl.int64), 0
    if ROWS == 32:  # Passes over one block are launched together, so that they share it in L2.
        passes = tl.cdiv(rows, ROWS)
        block = (tl.program_id(0) // passes).to(tl.int64)
        top = tl.program_id(0) % passes * ROWS
        x += top.to(tl.int64) * pitch
        y += top.to(tl.int64) * n_out
    steps, outputs = tl.cdiv(n_in, TILES * 32), block * 32 + tl.arange(0, 32)[None, :]
    scale, offset = load_scale_and_bias(scales, bias, has_bias, outputs, n_out, INT8)
    values, places = _at_step(values, places, block * steps, TILES, PAIRS, INT8)
    i = tl.arange(0, ROWS * TILES * 32)
    m, k = i // (TILES * 256) * 8 + i // 32 % 8, i // 256 % TILES * 32 + i % 32
    total = tl.zeros([TILES, 32, ROWS], tl.float32)
    for t in tl.range(steps, num_stages=STAGES):
        own_values, own_places = _at_step(values, places, t, TILES, PAIRS, INT8)
        w = _expanded(own_values, own_places, x.dtype.element_ty, TILES, PAIRS, INT8)
        # Both operands are cut into runs of 4 columns, which is the kWidth that Triton chooses.
        w = w.reshape(TILES, 8, 4, 4, 2, 4).permute(0, 3, 1, 4, 2, 5)
        column = t * (TILES * 32) + k
        tile = tl.load(x + m * pitch + column, (m < rows - top) & (column < pitch), 0.0)
        tile = tile.reshape(ROWS // 8, TILES, 8, 4, 2, 4).permute(1, 4, 3, 5, 0, 2)
        total = tl.dot(w.reshape(TILES, 32, 32), tile.reshape(TILES, 32, ROWS), total)
    row = tl.arange(0, ROWS)[:, None]
    is_inside = (row < rows - top) & (outputs < n_out)
    sums = _sum_of_tiles(total, TILES, ROWS)
    tl.store(y + row.to(tl.int64) * n_out + outputs, sums * scale + offset, is_inside)


@triton.jit
def unpack(
    dense: tensor,
    pitch: tensor,
    values: tensor,
    places: tensor,
    scales: tensor,
    n_out: tensor,
    n_in: tensor,
    TILES: constexpr,
    PAIRS: constexpr,
    INT8: constexpr,
) -> None:
    """Write one step of one block into `dense`."""
    dtype: constexpr = dense.dtype.element_ty
    step, steps = tl.program_id(0), tl.cdiv(n_in, TILES * 32)
    values, places = _at_step(values, places, step.to(tl.int64), TILES, PAIRS, INT8)
    w = _expanded(values, places, tl.float16 if INT8 else dtype, TILES, PAIRS, INT8)
    w = w.reshape(TILES, 8, 4, 4, 8).permute(3, 1, 0, 2, 4).reshape(32, TILES * 32)
    row = (step // steps).to(tl.int64) * 32 + tl.arange(0, 32)[:, None]
    column = step % steps * (TILES * 32) + tl.arange(0, TILES * 32)[None, :]
    if INT8:
        w = (w.to(tl.float32) * tl.load(scales + row)).to(dtype)
    tl.store(dense + row * pitch + column, w, (row < n_out) & (column < pitch))
