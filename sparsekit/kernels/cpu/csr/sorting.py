"""Put entries into CSR order by a counting sort, which keeps the order within each row."""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from ..jit.job import Buffer, Count, reader, record
from ..jit.target import Target


class Sorting(NamedTuple):
    """Its last three arrays are the results, in int32."""

    height: Count
    width: Count
    entries: Count
    rows: Buffer
    columns: Buffer  # one for each entry, or if they are compressed, the offsets of CSC
    offsets: Buffer  # `height + 2` zeros. The last is set to -1 if an index is out of range.
    indices: Buffer
    order: Buffer  # where each entry was


def counting_sort(_: Target, index: np.dtype, is_compressed: bool) -> Callable[[Any], None]:
    """For one thread. Compressed columns are trusted."""
    results = dict.fromkeys(["offsets", "indices", "order"], np.int32)
    arguments = reader(record(Sorting, rows=index, columns=index, **results))

    def kernel(job: Any) -> None:
        _, (height, width, entries, rows, columns, offsets, indices, order) = arguments(job)
        for entry in range(entries):
            column = 0 if is_compressed else columns[entry]
            if not (0 <= rows[entry] < height and 0 <= column < width):
                offsets[height + 1] = -1
                return
            offsets[rows[entry] + 2] += 1
        for row in range(height):  # a row's start is kept where its end belongs, and moves up to it
            offsets[row + 2] += offsets[row + 1]
        for run in range(width if is_compressed else 1):
            first, end = (columns[run], columns[run + 1]) if is_compressed else (0, entries)
            for entry in range(first, end):
                place = offsets[rows[entry] + 1]
                offsets[rows[entry] + 1] = place + 1
                indices[place], order[place] = run if is_compressed else columns[entry], entry

    return kernel
