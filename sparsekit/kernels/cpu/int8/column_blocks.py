"""What all int8 layouts share. Besides their shape and that of their blocks, they have:

    scales      float32, for each weight row
    code_sums   float32, column blocks by weight rows: the sum of a row's codes in a column block

Both are padded with zeros to whole row blocks. A column block's columns share a scale of x. Its
products are summed exactly in 32 bits, and the column blocks are summed in float32, so no width can
overflow.
"""

import numpy as np

from ....weights.formats import INT8_STEP
from ..frame import memory
from ..frame.blocks import ceil_div, round_up

DEEPEST = INT8_STEP
ALIGNED = 64  # column blocks start at multiples of this on every target, so all round x alike

SCALES = {"scales": np.float32, "code_sums": np.float32}  # for a layout's record


def depth_for(n_in: int) -> int:
    """The columns in a column block. Column blocks are as few and as even as they can be."""
    column_blocks = max(ceil_div(n_in, DEEPEST), 1)
    return max(round_up(ceil_div(n_in, column_blocks), ALIGNED), ALIGNED)


def steps_for(n_in: int) -> int:
    return ceil_div(n_in, depth_for(n_in))


def table_bytes(n_out: int, n_in: int) -> int:
    """The size of `scales` and `code_sums`."""
    return 4 * n_out * (1 + steps_for(n_in))


def padded(values: np.ndarray, count: int) -> np.ndarray:
    """A flat, aligned copy, with zeros after it up to `count` elements."""
    result = memory.zeros(count, values.dtype)
    result[: values.size].reshape(values.shape)[...] = values
    return result
