"""CSR times a row-major float32 matrix, on the CSR's own arrays.

Rows are cut into short pieces, and the pieces are sorted by length, so that those of one program
end together. The pieces of a row that was cut go to spare rows of y. A second launch then adds them
up, with no atomics, so the result is repeatable.

    pieces   int32 (3, count): each one's row of y, first entry, and number of entries
"""

import triton
import triton.language as tl
from triton.language import constexpr, tensor


@triton.jit
def product(
    b: tensor,
    y: tensor,
    values: tensor,
    pieces: tensor,
    columns: tensor,
    count: tensor,
    vectors: tensor,
    PIECES: constexpr,
    ENTRIES: constexpr,
    COLUMNS: constexpr,
    VECTOR: constexpr,
    ADDS_UP: constexpr,
) -> None:
    """Take PIECES pieces, ENTRIES of each at a time, for COLUMNS columns of b.

    A row of b is `vectors` times VECTOR long. With ADDS_UP, entry i is a one in column i.
    """
    width = vectors * VECTOR  # from which Triton learns how wide its loads may be
    groups = tl.cdiv(count, PIECES)
    first = tl.program_id(0) % groups * PIECES
    piece, entry = first + tl.arange(0, PIECES), tl.arange(0, ENTRIES)[:, None]
    column = tl.program_id(0) // groups * COLUMNS + tl.arange(0, COLUMNS)
    begins, lengths = pieces + count, pieces + count + count
    begin = tl.load(begins + piece, piece < count, 0)
    length = tl.load(lengths + piece, piece < count, 0)
    total = tl.zeros([ENTRIES, PIECES, COLUMNS], tl.float32)
    for done in range(0, tl.load(lengths + first), ENTRIES):
        at, live = begin[None, :] + done + entry, done + entry < length[None, :]
        if ADDS_UP:
            source, value = at.to(tl.int64), live.to(tl.float32)
        else:
            source = tl.load(columns + at, live, 0).to(tl.int64)
            value = tl.load(values + at, live, 0.0)
        is_inside = live[:, :, None] & (column < width)[None, None, :]
        line = tl.load(b + source[:, :, None] * width + column[None, None, :], is_inside, 0.0)
        total += value[:, :, None] * line
    target = tl.load(pieces + piece, piece < count, 0).to(tl.int64)
    is_inside = (piece < count)[:, None] & (column < width)[None, :]
    tl.store(y + target[:, None] * width + column[None, :], tl.sum(total, 0), is_inside)
