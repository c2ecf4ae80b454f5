"""The window layout, in which zeros at any places save whole dot products.

A row block has a weight row for each lane of a vector. A *window* is a short run of x's columns,
and gives each row its next four non-zeros as far as they lie within the run: a vector of their
positions, and then one of their codes. One byte permute then fetches all the inputs for one dot
product. A column block's tiles are stored together, so that its part of x stays in L1 for all of
them.

Where a permute reaches only 16 bytes, most slots of a very sparse weight stay empty. A *wide*
window takes two permutes to reach twice as far.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from ..csr.layout import Csr, Dense, csr_record
from ..frame import memory
from ..frame.blocks import ceil_div
from ..frame.traversal import inlined, row_block_kernel, tile_kernel
from ..int8.column_blocks import SCALES, depth_for, padded, steps_for
from ..int8.quantize_inputs import Lines
from ..jit.job import Buffer, Count, at, record
from ..jit.runtime import Runtime
from ..jit.target import Target
from ..simd.int8 import PAIR_LIMIT, QUAD, byte_simd

CHUNK = 1 << 12  # windows that are unpacked at a time


class Windows(NamedTuple):
    n_out: Count
    n_in: Count
    depth: Count
    row_blocks: Count
    column_blocks: Count
    height: Count  # weight rows in a row block
    position_bytes: Count  # in a window; see `ByteSimd.load_positions` and `load_wide_positions`
    plane_stride: Count
    scales: Buffer
    code_sums: Buffer
    starts: Buffer  # int64, column blocks * row blocks + 1: each tile's first window
    places: Buffer  # uint16: where in a line each window starts
    contents: Buffer  # uint8: each window's positions and codes


class Progress(NamedTuple):
    """What packing works with. It goes over the weight twice, and the first time only counts."""

    is_counting: Count
    entries: Buffer  # int64: for each row, the next entry to place


WINDOWS = record(Windows, **SCALES, starts=np.int64, places=np.uint16, contents=np.uint8)


def lines_for(target: Target) -> Lines:
    """A window as wide as a cache line is loaded from whichever of two copies has it aligned."""
    simd = byte_simd(target)
    planes = 2 if simd.window == 64 else 1
    return Lines(are_unsigned=simd.has_vnni or simd.adds_pairs, planes=planes)


def grain(target: Target) -> int:
    """Windows start at multiples of this many columns."""
    planes = lines_for(target).planes
    return byte_simd(target).window // planes if planes > 1 else 1


def width_of(target: Target, is_wide: bool) -> int:
    """The columns in a window."""
    return byte_simd(target).window * (2 if is_wide else 1)


def position_bytes(target: Target, is_wide: bool) -> int:
    simd = byte_simd(target)
    if simd.window > 16:
        return simd.size
    return simd.size // 2 + (QUAD * ceil_div(simd.lanes, 8) if is_wide else 0)


def pack(csr: Csr, scales: np.ndarray, is_wide: bool, runtime: Runtime) -> Windows:
    target = runtime.target
    height = byte_simd(target).lanes
    row_blocks, column_blocks = ceil_div(csr.n_out, height), steps_for(csr.n_in)
    packed = Windows(
        csr.n_out,
        csr.n_in,
        depth_for(csr.n_in),
        row_blocks,
        column_blocks,
        height,
        position_bytes(target, is_wide),
        lines_for(target).plane_stride,
        scales=padded(scales, row_blocks * height),
        code_sums=memory.zeros(column_blocks * row_blocks * height, np.float32),
        starts=np.zeros(column_blocks * row_blocks + 1, np.int64),
        places=np.zeros(0, np.uint16),
        contents=np.zeros(0, np.uint8),
    )

    def run(is_counting: bool) -> None:
        progress = Progress(is_counting, csr.offsets.copy())
        # An entry's branches take about as long as moving 16 bytes.
        runtime.run(pack_windows, [is_wide], packed, csr, progress, size=16 * len(csr.values))

    run(is_counting=True)
    count = packed.starts.cumsum(out=packed.starts)[-1]
    size = count * (packed.position_bytes + height * QUAD)
    packed = packed._replace(
        places=np.zeros(count, np.uint16), contents=memory.zeros(size, np.uint8)
    )
    run(is_counting=False)
    return packed


def unpack(packed: Windows, runtime: Runtime) -> np.ndarray:
    """The dense int8 matrix."""
    whole = np.zeros((packed.row_blocks * packed.height, packed.n_in), np.int8)
    is_wide = packed.position_bytes != position_bytes(runtime.target, is_wide=False)
    # A slot takes about as long as moving 8 bytes.
    runtime.run(unpack_windows, [is_wide], packed, Dense(whole), size=4 * packed.contents.size)
    return whole[: packed.n_out]


def unpack_in_numpy(packed: Windows) -> np.ndarray:
    """The same, without compiled code."""
    dense, size = np.zeros(packed.n_out * packed.n_in, np.int8), packed.height * QUAD
    tiles = np.repeat(np.arange(packed.column_blocks * packed.row_blocks), np.diff(packed.starts))
    column_blocks, row_blocks = np.divmod(tiles, max(packed.row_blocks, 1))
    columns = column_blocks * packed.depth + packed.places % packed.plane_stride
    corners = row_blocks * (packed.height * packed.n_in) + columns
    rows = np.arange(size) // QUAD * packed.n_in
    contents = packed.contents.reshape(-1, packed.position_bytes + size)
    for first in range(0, len(contents), CHUNK):
        positions, codes = np.hsplit(contents[first : first + CHUNK], [packed.position_bytes])
        used = np.flatnonzero(codes != 0)
        places = corners[first : first + CHUNK, None] + rows + _as_bytes(positions, size)
        dense[places.take(used)] = codes.take(used).view(np.int8)
    return dense.reshape(packed.n_out, packed.n_in)


def _as_bytes(positions: np.ndarray, size: int) -> np.ndarray:
    """Stored positions, with a byte for each of a window's `size` slots."""
    if positions.shape[1] == size:
        return positions
    nibbles, fifth_bits = np.hsplit(positions, [size // 2])
    found = np.hstack([nibbles & 15, nibbles >> 4])
    if fifth_bits.size:
        lanes, slots = np.divmod(np.arange(size, dtype=np.uint8), QUAD)
        found |= (fifth_bits[:, lanes // 8 * QUAD + slots] >> lanes % 8 & 1) << 4
    return found


def pack_windows(target: Target, is_wide: bool) -> Callable[[Any], None]:
    simd, form = byte_simd(target), lines_for(target)
    height, width, multiple = simd.lanes, width_of(target, is_wide), grain(target)
    fifth_bits_at, codes_at = position_bytes(target, False), position_bytes(target, is_wide)
    planes, window_bytes, low_bits = form.planes, codes_at + simd.size, simd.window - 1
    pair_limit = PAIR_LIMIT if simd.adds_pairs else 2 * 127

    @inlined
    def fill_quad(csr: Any, entry: int, end: int, left: int, right: int) -> tuple[int, int, int]:
        """Take a row's next entries before column `right`, for as long as they find a slot.

        Returns the next entry, and a byte of positions and of codes for each slot.
        """
        positions = codes = 0
        first_pair = second_pair = 0  # how many each holds
        first_code = second_code = 0  # the one in each that awaits a partner
        while entry < end and csr.columns[entry] < right:
            code = csr.values[entry]
            if first_pair < 2 and abs(first_code + code) <= pair_limit:
                slot, first_pair, first_code = first_pair, first_pair + 1, code
            elif second_pair < 2 and abs(second_code + code) <= pair_limit:
                slot, second_pair, second_code = 2 + second_pair, second_pair + 1, code
            else:
                break
            positions |= csr.columns[entry] - left << 8 * slot
            codes |= (code & 255) << 8 * slot
            entry += 1
        return entry, positions, codes

    @inlined
    def write_quad(content: Any, lane: int, positions: int, codes: int) -> Any:
        """Write what `fill_quad` found into a window, and return the sum of its codes."""
        total = np.int64(0)
        for slot in range(QUAD):
            byte, code = lane * QUAD + slot, np.int8(codes >> 8 * slot)
            position = positions >> 8 * slot & 255
            content[byte % fifth_bits_at] |= (position & low_bits) << byte // fifth_bits_at * 4
            if is_wide:
                content[fifth_bits_at + lane // 8 * QUAD + slot] |= position >> 4 << lane % 8
            content[codes_at + byte] = code
            total += code
        return total

    def visit(given: tuple, row_block: int) -> None:
        packed, csr, progress = given
        top = row_block * height
        bottom = min(top + height, csr.n_out)
        for column_block in range(packed.column_blocks):
            tile, start = column_block * packed.row_blocks + row_block, column_block * packed.depth
            window, stop = 0 if progress.is_counting else packed.starts[tile], start + packed.depth
            while True:
                left = stop
                for row in range(top, bottom):
                    if progress.entries[row] < csr.offsets[row + 1]:
                        left = min(left, csr.columns[progress.entries[row]])
                if left == stop:
                    break
                left -= left % multiple
                content = at(packed.contents, window * window_bytes)
                for row in range(top, bottom):
                    entry, end = progress.entries[row], csr.offsets[row + 1]
                    progress.entries[row], positions, codes = fill_quad(
                        csr, entry, end, left, min(left + width, stop)
                    )
                    if progress.is_counting:
                        continue
                    total = write_quad(content, row - top, positions, codes)
                    packed.code_sums[column_block * packed.row_blocks * height + row] += total
                if not progress.is_counting:
                    plane = left // multiple % planes
                    packed.places[window] = left - start + plane * packed.plane_stride
                window += 1
            if progress.is_counting:
                packed.starts[tile + 1] = window

    records = WINDOWS, csr_record(np.dtype(np.int8)), record(Progress, entries=np.int64)
    return row_block_kernel(visit, *records)


def unpack_windows(target: Target, is_wide: bool) -> Callable[[Any], None]:
    simd, plane_stride = byte_simd(target), lines_for(target).plane_stride
    fifth_bits_at, codes_at = position_bytes(target, False), position_bytes(target, is_wide)
    height, window_bytes, low_bits = simd.lanes, codes_at + simd.size, simd.window - 1

    def unpack_tile(
        packed: Windows, others: tuple[Dense], row_block: int, column_block: int
    ) -> None:
        tile = column_block * packed.row_blocks + row_block
        corner = row_block * height * packed.n_in + column_block * packed.depth
        for window in range(packed.starts[tile], packed.starts[tile + 1]):
            content = at(packed.contents, window * window_bytes)
            left = corner + packed.places[window] % plane_stride
            for lane in range(height):
                row = at(others[0].values, left + lane * packed.n_in)
                for slot in range(QUAD):
                    byte = lane * QUAD + slot
                    position = content[byte % fifth_bits_at] >> byte // fifth_bits_at * 4 & low_bits
                    if is_wide:
                        fifth_bits = content[fifth_bits_at + lane // 8 * QUAD + slot]
                        position |= (fifth_bits >> lane % 8 & 1) << 4
                    row[position] |= content[codes_at + byte]  # an empty slot changes nothing

    return tile_kernel(unpack_tile, WINDOWS, record(Dense, values=np.uint8))
