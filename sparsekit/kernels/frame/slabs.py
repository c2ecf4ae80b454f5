"""What all layouts share: slabs of weight rows, cut into steps of columns.

A *tile* is one step of one slab; tiles are stored slab by slab. Every layout has these fields:

    n_out, n_in, depth   the weight's shape, and the columns in a step
    slabs, steps         how many there are
    first_rows           int64, slabs + 1: where each slab starts, a multiple of GROUP
    values               the values, tile by tile
"""

GROUP = 16  # weight rows that are stored together: whole vectors on every target
SLACK = 16  # zeros after the values, since a vector load may start at the last one


def ceil_div(count: int, size: int) -> int:
    return -(-count // size)


def round_up(count: int, size: int) -> int:
    return ceil_div(count, size) * size
