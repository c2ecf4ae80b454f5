"""The shape of a row-major weight, as the product's frame wants it.

Nothing is packed. The weight's address comes with each call, since its owner may move it.
"""

from typing import NamedTuple

import numpy as np
from numba.core import types

from ..frame.blocks import GROUP, ceil_div
from ..jit.job import Buffer, Count, record


class RowMajor(NamedTuple):
    n_out: Count
    n_in: Count
    depth: Count  # the columns in one column block, which for few rows is a vector
    row_blocks: Count
    column_blocks: Count
    first_rows: Buffer


def row_major_record() -> types.Type:
    return record(RowMajor, first_rows=np.int64)


def describe(n_out: int, n_in: int, depth: int) -> RowMajor:
    """Cut a weight into row blocks of GROUP rows. Bitmasks and pairs start with these fields."""
    row_blocks = ceil_div(n_out, GROUP)
    first_rows = np.arange(row_blocks + 1, dtype=np.int64) * GROUP
    return RowMajor(n_out, n_in, depth, row_blocks, ceil_div(n_in, depth), first_rows)
