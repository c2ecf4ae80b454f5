"""The vector layer on its own, for every target that this CPU can run."""

from typing import Any, NamedTuple

import numpy as np
import pytest
import torch

from sparsekit.kernels.cpu.jit.control import span
from sparsekit.kernels.cpu.jit.job import reader, record
from sparsekit.kernels.cpu.jit.runtime import Runtime
from sparsekit.kernels.cpu.jit.target import PRECISIONS, Target, host_target
from sparsekit.kernels.cpu.jit.threads import Threads
from sparsekit.kernels.cpu.jit.tracer import tile
from sparsekit.kernels.cpu.simd.floats import Simd
from sparsekit.weights.matrix import from_raw_bits, raw_bits

HOST = host_target()
LESSER = {
    "avx2": ("haswell", "+avx2,+fma,+f16c"),
    "ssse3": ("core2", "+ssse3"),
    "sse2": ("x86-64", "+sse2"),
}


class Arrays(NamedTuple):
    count: Any
    source: Any
    target: Any


@pytest.fixture(params=["host", *LESSER])
def runtime(request):
    target = HOST
    if request.param != "host":
        target = Target(HOST.triple, *LESSER[request.param])
        if not HOST.has(*target.features.replace("+", "").split(",")):
            pytest.skip(f"kernels here are not compiled with {request.param}")
    return Runtime(target, Threads(), lambda: 1)


def kernel_of(body, source, target):
    arguments, traced = reader(record(Arrays, source=source, target=target)), tile(body)

    def kernel(job):
        traced(arguments(job)[1])

    return kernel


def convert(target, precision, source, result):
    simd = Simd(target, precision)

    def body(arrays):
        for i in span(0, arrays.count, simd.lanes):
            simd.store(arrays.target + i, simd.load(arrays.source + i))

    return kernel_of(body, source, result)


def expand_by_every_mask(target, precision):
    simd = Simd(target, precision)

    def body(arrays):
        for mask in span(0, arrays.count):
            expanded = simd.expand(arrays.source + simd.lanes // 2, mask)
            simd.store(arrays.target + mask * simd.lanes, expanded)

    return kernel_of(body, precision.stored, precision.summed)


def converted(runtime, name, source, dtype):
    result = np.zeros(len(source), dtype)
    runtime.run(
        convert, [PRECISIONS[name], source.dtype, result.dtype], Arrays(len(source), source, result)
    )
    return result


@pytest.mark.parametrize("name", ["float16", "bfloat16"])
def test_every_16_bit_value_widens_exactly(runtime, name):
    bits = np.arange(1 << 16, dtype=np.uint16)
    expected = from_raw_bits(bits, getattr(torch, name)).float().numpy()
    np.testing.assert_array_equal(converted(runtime, name, bits, np.float32), expected)


@pytest.mark.parametrize("name", ["float16", "bfloat16"])
def test_narrowing_rounds_as_torch_does(runtime, name):
    tops = np.arange(1 << 20, dtype=np.uint32) << 12  # every tie of either format is among these
    floats = np.concatenate([tops, tops + 1, tops - 1]).view(np.float32)
    dtype = getattr(torch, name)
    ours = from_raw_bits(converted(runtime, name, floats, np.uint16), dtype)
    torch.testing.assert_close(
        ours, torch.from_numpy(floats).to(dtype), rtol=0, atol=0, equal_nan=True
    )


@pytest.mark.parametrize("name", PRECISIONS)
def test_expand_under_every_mask(runtime, name):
    precision = PRECISIONS[name]
    lanes = Simd(runtime.target, precision).lanes
    before = torch.full([lanes // 2], torch.nan)  # may be read, but must not be used
    values = raw_bits(torch.cat([before, torch.arange(1, lanes + 1)]).to(getattr(torch, name)))
    result = np.zeros((1 << lanes, lanes), precision.summed)
    runtime.run(expand_by_every_mask, [precision], Arrays(len(result), values, result))
    bits = np.arange(1 << lanes)[:, None] >> np.arange(lanes) & 1
    np.testing.assert_array_equal(result, bits.cumsum(1) * bits)
