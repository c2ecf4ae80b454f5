"""Attention for one query at a time, which is bound by reading the keys and values."""

import functools
from collections.abc import Callable
from typing import Any

from ..jit.control import span
from ..jit.instructions import greatest, least
from ..jit.target import Precision, Target
from ..jit.tracer import Pointer, Value, Variable
from ..simd.floats import Simd
from .operands import LOWEST, Head, Sizes, attention_kernel, inverse_of, power_of_two, scale_of

AHEAD = 16  # rows of k or v that are prefetched


def spare_for(keys: int, width: int) -> int:
    return width + keys + 16


def attention_gemv(target: Target, precision: Precision, width: int) -> Callable[[Any], None]:
    simd = Simd(target, precision)
    lanes, places = simd.lanes, range(0, width, simd.lanes)
    at_once = target.registers // 2  # vectors of sums

    def row_of(start: Pointer, stride: Value, head: Head, index: Value) -> Pointer:
        row = start + (head.seen[index] >> 1) * stride
        (row + stride * AHEAD).prefetch(0, width * precision.itemsize)
        return row

    def score(sizes: Sizes, head: Head, q: Pointer, scores: Pointer) -> Value:
        """Write the scores, and return the greatest. The last key's fills out its vector."""
        highest = Variable(simd.filled(LOWEST))
        for first in span(0, head.seen_count, lanes):
            dots = []
            for lane in range(lanes):
                key = row_of(head.k, sizes.k_row, head, least(first + lane, head.seen_count - 1))
                products = (simd.load(key + i) * simd.load(q + i) for i in places)
                dots.append(functools.reduce(Value.__add__, products))
            simd.store(scores + first, folded := simd.folded(dots))
            highest.set(greatest(folded, highest))
        return simd.across(highest, greatest)

    def attend(sizes: Sizes, head: Head) -> None:
        q, scores = head.spare, head.spare + width
        for i in places:
            simd.store(q + i, simd.load(head.q + i) * scale_of(simd, sizes))
        highest, total = score(sizes, head, q, scores), Variable(simd.zero)
        for first in span(0, head.seen_count, lanes):
            weights = power_of_two(simd, simd.load(scores + first) - highest)
            simd.store(scores + first, weights)
            total += simd.first_lanes(weights, least(head.seen_count - first, lanes))
        inverse = inverse_of(simd, simd.across(total, Value.__add__))
        for left in range(0, len(places), at_once):
            sums = {i: Variable(simd.zero) for i in places[left : left + at_once]}
            for index in span(0, head.seen_count):
                weight, value = simd.splat(scores + index), row_of(head.v, sizes.v_row, head, index)
                for i, own in sums.items():
                    own += weight * simd.load(value + i)
            for i, own in sums.items():
                simd.store(head.y + i, own * inverse)

    return attention_kernel(precision, width, 1, attend)
