"""The operands of attention, and what its two kernels share."""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
from llvmlite import ir

from ..jit.control import span, when
from ..jit.instructions import choose, least
from ..jit.job import Buffer, Count, Team, reader, record
from ..jit.schedule import each_unit
from ..jit.target import Precision
from ..jit.tracer import I8, I32, I64, Pointer, Value, Variable, tile
from ..simd.floats import Simd

LOWEST = float(np.finfo(np.float32).min)  # where a greatest score starts: -inf would give NaN
ROUNDER = 1.5 * 2**23 + 127  # a float32 sum with this is whole, and ends in a biased exponent
# 2 to the power of x, between -0.5 and 0.5, to a relative error of 8e-8. Highest power first.
POWERS = 1.3276471e-3, 9.6755413e-3, 5.5507133e-2, 2.4022120e-1, 6.9314697e-1, 1.0000001
MASK_RUN = 32  # bytes of a mask that are read at once


class Addresses(NamedTuple):
    q: Buffer
    k: Buffer
    v: Buffer
    mask: Buffer  # bytes, which are non-zero where a query sees a key; or null
    y: Buffer  # contiguous (batch, queries, heads, width)
    scratch: Buffer


class Sizes(NamedTuple):
    """Strides count elements, and those of the last dimensions are all 1."""

    batch: Count
    heads: Count
    queries: Count
    keys: Count
    group: Count  # heads that share one head of k and v
    is_causal: Count  # query i sees the keys up to i
    scale: Count  # the bits of a float32, by which scores become powers of two
    scratch_stride: Count
    q_batch: Count
    q_head: Count
    q_row: Count
    k_batch: Count
    k_head: Count
    k_row: Count
    v_batch: Count
    v_head: Count
    v_row: Count
    mask_batch: Count
    mask_head: Count
    mask_row: Count


class Head(NamedTuple):
    """One unit of work: some consecutive queries of one head."""

    first: Value
    size: Value
    q: Pointer  # these three are at the first query's row
    y: Pointer
    mask: Pointer
    k: Pointer
    v: Pointer
    seen: Pointer  # int64: each key that any of the queries sees, doubled, plus 1 unless all do
    seen_count: Value
    spare: Pointer


def scale_bits(scale: float) -> int:
    return int(np.float32(scale * math.log2(math.e)).view(np.uint32))


def scratch_for_keys(keys: Any) -> Any:
    """The floats at the start of a thread's scratch: `Head.seen`, and two bytes for each key."""
    return (keys + 2 * MASK_RUN) * 3 & -MASK_RUN


def attention_kernel(
    precision: Precision, width: int, grain: int, attend: Callable[[Sizes, Head], None]
) -> Callable[[Any], None]:
    """Make the kernel that calls `attend` for each `grain` queries of each head."""
    floats = dict.fromkeys("qkvy", precision.stored)
    addresses = record(Addresses, **floats, mask=np.uint8, scratch=np.float32)
    arguments = reader(addresses, record(Sizes))

    @tile
    def take_units(team: Team, at: Addresses, sizes: Sizes) -> None:
        scratch = at.scratch + team.part * sizes.scratch_stride
        grains = (sizes.queries + (grain - 1)) // grain
        for number in each_unit(team, sizes.batch * sizes.heads * grains):
            pair = number // grains
            first, item = (number - pair * grains) * grain, pair // sizes.heads
            head, count = pair - item * sizes.heads, least(sizes.queries - first, grain)
            shared = head // sizes.group
            mask = at.mask + item * sizes.mask_batch + head * sizes.mask_head
            mask = mask + first * sizes.mask_row
            unit = Head(
                first=first,
                size=count,
                q=at.q + item * sizes.q_batch + head * sizes.q_head + first * sizes.q_row,
                y=at.y + ((item * sizes.queries + first) * sizes.heads + head) * width,
                mask=mask,
                k=at.k + item * sizes.k_batch + shared * sizes.k_head,
                v=at.v + item * sizes.v_batch + shared * sizes.v_head,
                seen=scratch.to(I64),
                seen_count=_list_keys(sizes, at.mask.exists, mask, first, count, scratch.to(I64)),
                spare=scratch + scratch_for_keys(sizes.keys),
            )
            attend(sizes, unit)

    def kernel(job: Any) -> None:
        team, at, sizes = arguments(job)
        take_units(team, at, sizes)

    return kernel


def _list_keys(
    sizes: Sizes, has_mask: Value, mask: Pointer, first: Value, count: Value, seen: Pointer
) -> Value:
    """Fill `Head.seen`, and return its length."""
    found = Variable(0)
    with when(has_mask ^ 1):
        found.set(choose(sizes.is_causal > 0, least(first + count, sizes.keys), sizes.keys))
        for key in span(0, found):
            (seen + key).write(key * 2 + choose((sizes.is_causal > 0) & (key > first), 1, 0))
    with when(has_mask):
        by_any = (seen + sizes.keys + 1).to(I8)
        by_all, whole = by_any + sizes.keys, sizes.keys & -MASK_RUN
        for start, end, run in [(0, whole, MASK_RUN), (whole, sizes.keys, 1)]:
            for key in span(start, end, run):
                kind = ir.VectorType(I8, run)
                some, every = (Variable((mask + key).read(kind)) for _ in range(2))
                for row in span(1, choose(sizes.mask_row.equals(0), 1, count)):
                    own = (mask + row * sizes.mask_row + key).read(kind)
                    some.set(some | own)
                    every.set(every & own)
                (by_any + key).write(some)
                (by_all + key).write(every)
        for key in span(0, sizes.keys):
            (seen + found).write(key * 2 + choose(by_all[key] > 0, 0, 1))
            found += choose(by_any[key] > 0, 1, 0)
    return Value(found.llvm)


def scale_of(simd: Simd, sizes: Sizes) -> Value:
    halves = sizes.scale.view(ir.VectorType(simd.scalar, 2))
    return simd.spread(halves)


def power_of_two(simd: Simd, x: Value) -> Value:
    """For x of 0 or less, or NaN. A result that would be near the subnormals is zero."""
    rounded = x + ROUNDER
    fraction, result = x - (rounded - ROUNDER), simd.filled(POWERS[0])
    for coefficient in POWERS[1:]:
        result = result * fraction + coefficient
    power = (rounded.view(ir.VectorType(I32, simd.lanes)) << 23).view(simd.vector)
    return choose(x < -100, simd.zero, result * power)


def inverse_of(simd: Simd, total: Value) -> Value:
    """One over the sum of a query's weights. A query that sees no key gives zeros, as in torch."""
    return choose(total.equals(0), simd.zero, simd.filled(1.0) / total)
