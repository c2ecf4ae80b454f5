"""What all layouts share: the weight is cut into row blocks, and those into column blocks.

A *tile* is one column block of one row block. A row block's tiles are stored together. A *chunk* is
the run of row blocks that a thread takes at a time. Every layout has these fields:

    n_out, n_in, depth          the weight's shape, and the columns in a column block
    row_blocks, column_blocks   how many there are
    first_rows                  int64, row_blocks + 1: where each starts, a multiple of GROUP
    values                      the values, tile by tile
"""

GROUP = 16  # weight rows that are stored together: whole vectors on every target
SLACK = 16  # zeros after the values, since a vector load may start at the last one


def ceil_div(count: int, size: int) -> int:
    return -(-count // size)


def round_up(count: int, size: int) -> int:
    return ceil_div(count, size) * size
