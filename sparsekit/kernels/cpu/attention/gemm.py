"""Attention for many queries, with a running softmax over blocks of keys.

A lane is a query. So both products broadcast from k or v as they lie, and nothing is ever added
across lanes. Scratch holds a line of `PANEL` vectors for each column of q, each column of y and
each key of a block.
"""

import math
from collections.abc import Callable
from typing import Any

from ..frame.operands import clear
from ..jit.control import cases, span, when
from ..jit.instructions import choose, greatest, least
from ..jit.target import Precision, Target
from ..jit.tracer import Pointer, Value, Variable
from ..simd.floats import Simd
from .operands import LOWEST, Head, Sizes, attention_kernel, inverse_of, power_of_two, scale_of

PANEL = 3  # vectors of queries
BLOCK = 32  # keys


def grain(target: Target) -> int:
    return PANEL * target.vector_bytes // 4


def spare_for(target: Target, width: int) -> int:
    return (2 * width + BLOCK + 3) * grain(target) + BLOCK * width


def attention_gemm(target: Target, precision: Precision, width: int) -> Callable[[Any], None]:
    simd, line = Simd(target, precision), grain(target)
    lanes, tall = simd.lanes, min(target.registers // 4, simd.lanes)  # rows of a register tile

    def multiply(
        sums: list[list[Variable]], lines: Pointer, depth: Value | int, number: Callable[..., Any]
    ) -> None:
        """Add `depth` lines to each row of sums, each times `number(row, step)`."""
        for step in span(0, depth):
            vectors = [simd.load(lines + step * line + i * lanes) for i in range(len(sums[0]))]
            for row, own in enumerate(sums):
                factor = simd.splat(number(row, step))
                for total, vector in zip(own, vectors, strict=True):
                    total += factor * vector

    def gather(source: Pointer, stride: Value, keys: Pointer, count: Value, rows: Pointer) -> None:
        """Copy a block of k or v as float32. The last key fills out its register tile."""
        for index in span(0, (count + (tall - 1)) & -tall):
            row = source + (keys[least(index, count - 1)] >> 1) * stride
            (row + stride * BLOCK).prefetch(0, width * precision.itemsize, level=2)
            for i in range(0, width, lanes):
                simd.store(rows + index * width + i, simd.load(row + i))

    def hide(sizes: Sizes, head: Head, keys: Pointer, count: Value, scores: Pointer) -> None:
        """Give -inf to the queries that do not see a key."""
        hidden = simd.lane(simd.filled(-math.inf), 0)
        for index in span(0, count):
            with when((keys[index] & 1) > 0):
                key, own = keys[index] >> 1, scores + index * line
                with when(sizes.is_causal > 0):
                    for query in span(0, key - head.first):
                        (own + query).write(hidden)
                with when(sizes.is_causal.equals(0)):
                    for query in span(0, head.size):
                        is_seen = head.mask[query * sizes.mask_row + key] > 0
                        (own + query).write(choose(is_seen, simd.load(own + query, 1), hidden))

    def weigh(scores: Pointer, count: Value, state: Pointer) -> None:
        """Turn one vector's scores into weights.

        `state` has lines for the greatest score so far, for the sum of the weights, and for what
        the earlier sums must now be multiplied by.
        """
        before = simd.load(state)
        highest = Variable(before)
        for index in span(0, count):
            highest.set(greatest(simd.load(scores + index * line), highest))
        factor = power_of_two(simd, before - highest)
        total = Variable(simd.load(state + line) * factor)
        for index in span(0, count):
            weights = power_of_two(simd, simd.load(scores + index * line) - highest)
            simd.store(scores + index * line, weights)
            total += weights
        for number, vector in enumerate([highest, total, factor]):
            simd.store(state + number * line, vector)

    def attend(sizes: Sizes, head: Head) -> None:
        q, y, scores = (head.spare + number * width * line for number in range(3))
        state = scores + BLOCK * line
        rows, vectors = state + 3 * line, (head.size + (lanes - 1)) // lanes
        clear(simd, y, width * line)
        for first in span(0, head.size, lanes):
            simd.store(state + first, simd.filled(LOWEST))
            simd.store(state + line + first, simd.zero)
            own = [head.q + least(first + i, head.size - 1) * sizes.q_row for i in range(lanes)]
            for left in span(0, width, lanes):
                for i, column in enumerate(simd.transpose([simd.load(at + left) for at in own])):
                    simd.store(q + (left + i) * line + first, column * scale_of(simd, sizes))

        for start in span(0, head.seen_count, BLOCK):
            keys, count = head.seen + start, least(head.seen_count - start, BLOCK)
            gather(head.k, sizes.k_row, keys, count, rows)
            for used in cases(vectors, PANEL):
                for top in span(0, count, tall):
                    sums = [[Variable(simd.zero) for _ in range(used)] for _ in range(tall)]
                    multiply(sums, q, width, lambda r, i, at=rows + top * width: at + i + r * width)
                    store(sums, scores + top * line)
            hide(sizes, head, keys, count, scores)
            for first in span(0, head.size, lanes):
                weigh(scores + first, count, state + first)
            gather(head.v, sizes.v_row, keys, count, rows)
            for used in cases(vectors, PANEL):
                for left in span(0, width, tall):
                    sums = rescaled(y + left * line, state + 2 * line, used)
                    multiply(sums, scores, count, lambda r, i, at=rows + left: at + i * width + r)
                    store(sums, y + left * line)

        for first in span(0, head.size, lanes):
            inverse = inverse_of(simd, simd.load(state + line + first))
            for left in span(0, width, lanes):
                columns = [simd.load(y + (left + i) * line + first) * inverse for i in range(lanes)]
                for i, row in enumerate(simd.transpose(columns)):
                    with when(first + i < head.size):
                        simd.store(head.y + (first + i) * sizes.heads * width + left, row)

    def rescaled(lines: Pointer, factors: Pointer, used: int) -> list[list[Variable]]:
        places = range(0, used * lanes, lanes)
        return [
            [Variable(simd.load(lines + (row * line + i)) * simd.load(factors + i)) for i in places]
            for row in range(tall)
        ]

    def store(sums: list[list[Variable]], lines: Pointer) -> None:
        for row, own in enumerate(sums):
            for i, total in enumerate(own):
                simd.store(lines + (row * line + i * lanes), total)

    return attention_kernel(precision, width, line, attend)
