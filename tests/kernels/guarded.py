"""Run every kernel with each of its buffers against an unreadable page. A stray access crashes."""

import ctypes
import dataclasses
import itertools
import mmap
import sys

import numpy as np
import torch

import sparsekit as sk
from sparsekit.api.prepare import planned_of
from sparsekit.backends import convolution as convolving
from sparsekit.backends import transposing, unfolding
from sparsekit.backends.cpu import numba_base, panels, slices
from sparsekit.backends.cpu.dense import DenseSimd
from sparsekit.backends.registry import unavailable
from sparsekit.files.compact import encodings
from sparsekit.kernels.cpu.frame import memory, product
from sparsekit.kernels.cpu.jit.runtime import Runtime
from sparsekit.kernels.cpu.slices.layout import Sliced
from sparsekit.ops import attention
from sparsekit.ops.sparse import compute, raw, unsorted
from sparsekit.weights.matrix import from_raw_bits, raw_bits
from sparsekit.weights.memory import strides_for

from ..helpers import (
    DTYPES,
    INT8_BACKENDS,
    OWN_KERNELS,
    assert_int8_product,
    assert_product,
    small_integers,
    weight_for,
)
from ..images import GEOMETRIES, PANEL_BACKENDS, convolution, exact
from ..ops.examples import EXAMPLES, integers
from ..ops.test_attention import HIDINGS, assert_attends, operands_for

at_end = True


def guarded(array):
    pages = -(-array.nbytes // mmap.PAGESIZE)
    region = np.frombuffer(mmap.mmap(-1, (pages + 2) * mmap.PAGESIZE), np.uint8)
    for page in (0, pages + 1):
        address = ctypes.c_void_p(region.ctypes.data + page * mmap.PAGESIZE)
        assert ctypes.CDLL(None).mprotect(address, ctypes.c_size_t(mmap.PAGESIZE), 0) == 0
    start = (pages + 1) * mmap.PAGESIZE - array.nbytes if at_end else mmap.PAGESIZE
    copy = region[start : start + array.nbytes].view(array.dtype).reshape(array.shape)
    copy[...] = array
    return copy


def guarded_fields(fields):
    return type(fields)(*(guarded(f) if isinstance(f, np.ndarray) else f for f in fields))


def guarded_tensor(tensor):
    return from_raw_bits(guarded(raw_bits(tensor)), tensor.dtype)


def guarded_zeros(shape, dtype):
    return guarded_tensor(torch.zeros(shape, dtype=dtype))


def guarded_maker(shape, dtype, is_channels_last=False):
    return lambda: guarded_zeros(shape, dtype).as_strided(
        shape, strides_for(shape, is_channels_last)
    )


def install():
    run, bind, bind_in_place = Runtime.run, product.job_for, DenseSimd.bind

    def run_guarded(self, recipe, settings, *arguments, size=0):
        copies = [guarded_fields(fields) for fields in arguments]
        run(self, recipe, settings, *copies, size=size)
        for fields, copy in zip(arguments, copies, strict=True):
            for field, result in zip(fields, copy, strict=True):
                if isinstance(field, np.ndarray) and field.flags.writeable:
                    field[...] = result

    def scratch(size):
        buffer = guarded(np.full(size, 0xFF, np.uint8))  # NaN in every format
        return buffer.ctypes.data, buffer

    Runtime.run, memory.scratch, numba_base.THREAD_WORTH = run_guarded, scratch, 1e-9
    product.job_for = lambda runtime, precision, tiling, weight, *rest: bind(
        runtime, precision, tiling, guarded_fields(weight), *rest
    )
    DenseSimd.bind = lambda self, stored, *rest: bind_in_place(
        self, dataclasses.replace(stored, tensor=guarded_tensor(stored.tensor)), *rest
    )
    slices.maker = numba_base.maker = convolving.maker = guarded_maker
    unfolding.fresh = panels.fresh = guarded_zeros


def check_floats():
    global at_end
    checked = 0
    for backend, dtype in [(b, d) for b in OWN_KERNELS for d in DTYPES if not unavailable(b, d)]:
        for shape, sparsity in [
            ((4, 4), 0.0),
            ((36, 52), 0.5),
            ((48, 128), 0.0),
            ((276, 140), 0.95),
            ((20, 1540), 0.5),
        ]:
            for at_end in (True, False):  # noqa: B007
                weight = weight_for(backend, shape, sparsity).to(dtype)
                packed = sk.prepare(weight, backend=backend)
                assert torch.equal(packed.to_dense(), weight)
                for rows in (1, 7, 17, 20, 21, 35, 161):
                    x, bias = (
                        guarded_tensor(torch.randn(s).to(dtype))
                        for s in [(rows, shape[1]), shape[0]]
                    )
                    assert_product(sk.linear(x, packed, bias), x, weight, bias)
                    checked += 1
                stored = planned_of(packed).stored.values()
                for each in stored if backend != "dense_simd" else []:
                    refilled = each.refilled(-weight, packed.structure.nnz)
                    assert torch.equal(refilled.to_dense(), -weight)
    return checked


def check_matrices():
    global at_end
    checked = 0
    compute.fresh = compute.zeroed = transposing.fresh = guarded_zeros
    for make, dtype in itertools.product(EXAMPLES.values(), ["float32", "float64"]):
        for at_end, columns in itertools.product((True, False), (1, 3, 16, 21, 300)):  # noqa: B007
            a = make().astype(dtype)
            b, left = (integers(size, columns, dtype=dtype) for size in a.shape[::-1])
            for each in (a, a.tocsc()):
                for name in ("indptr", "indices", "data"):
                    setattr(each, name, guarded(getattr(each, name)))
                operands = [torch.from_numpy(guarded(array)) for array in (left, b)]
                assert np.array_equal(sk.matmul(each, operands[1]), a @ b)
                compute.sampled(raw.entries_of(each).pattern, *operands)
                assert torch.equal(transposing.row_major(operands[1].T), operands[1].T)
                checked += 1
            if columns < 16:
                check_other_layouts(a, operands[1])
    return checked


def check_other_layouts(a, b):
    packed = sk.prepare(a, backend="numba_slices")
    (stored,) = planned_of(packed).stored.values()
    object.__setattr__(stored, "sliced", Sliced(*map(guarded_fields, stored.sliced)))
    assert np.array_equal(packed @ b, a @ b.numpy())
    edges, weights = (torch.from_numpy(guarded(x)) for x in (np.stack(a.tocoo().coords), a.data))
    y = unsorted.product(edges, unsorted.Direction(a.shape, 0), weights, b, is_mean=False)
    assert np.array_equal(y, a @ b.numpy())


def check_int8():
    global at_end
    checked = 0
    shapes = [((1, 1), 0.0), ((37, 53), 0.5), ((64, 1024), 0.0), ((276, 1091), 0.95), ((16, 8), 1)]
    shapes += [((1015, 70), 0.8)]  # whole blocks, in streams of unequal lengths
    for backend, dtype in itertools.product(INT8_BACKENDS, DTYPES[:2]):
        for (shape, sparsity), at_end in itertools.product(shapes, (True, False)):  # noqa: B007
            weight = weight_for(backend, shape, sparsity).to(dtype)
            packed = sk.prepare(weight, backend=backend, quantize="int8")
            for rows, outlier in itertools.product((1, 7, 21, 161), (1, 1000)):
                x = torch.randn(rows, shape[1])
                x[:, ::300] *= outlier  # every column block gets a fine line, filling the scratch
                x, bias = (guarded_tensor(each.to(dtype)) for each in (x, torch.randn(shape[0])))
                assert_int8_product(sk.linear(x, packed, bias), x, packed.to_dense(), bias)
                checked += 1
    return checked


def check_images():
    global at_end
    checked = 0
    cases = [*itertools.product(PANEL_BACKENDS, DTYPES[:2]), ("numba_bitmask_gemv", torch.float32)]
    for (backend, dtype), (settings, shape) in itertools.product(cases, GEOMETRIES):
        for at_end, is_last in itertools.product((True, False), repeat=2):  # noqa: B007
            stock = convolution(backend, shape[1], 36, dtype=dtype, **settings)
            x = guarded_tensor(small_integers(shape, dtype))
            x = x.as_strided(shape, strides_for(shape, is_last))
            stock.bias.data = guarded_tensor(stock.bias.data)
            expected, ours = exact(stock, x), sk.convert(stock, backend=backend)
            with torch.no_grad():
                assert torch.equal(ours(x), expected)
            checked += 1
    return checked


def check_attention():
    global at_end
    checked, attention.THREAD_WORTH = 0, 1
    sizes = itertools.product(DTYPES[:2], (1, 3, 4, 25, 50), (1, 31, 32, 70), (16, 48))
    for (dtype, queries, keys, width), at_end in itertools.product(sizes, (True, False)):  # noqa: B007
        for hiding in HIDINGS:
            operands = operands_for((2, 4, queries, width), 2, keys, dtype, hiding)
            assert_attends(
                *(guarded_tensor(e.contiguous()) if torch.is_tensor(e) else e for e in operands),
                make=guarded_zeros,
            )
            checked += 1
    return checked


def check_masks():
    global at_end
    checked, encodings._WORTH_A_KERNEL = 0, 0
    shapes, shares = [(1, 1), (3, 8), (37, 53), (64, 1024)], [0, 0.5, 0.999]
    for dtype, shape, share in itertools.product([*DTYPES, torch.int8], shapes, shares):
        for at_end in (True, False):  # noqa: B007
            dense = small_integers(shape, dtype) * (torch.rand(shape) >= share)
            mask = torch.from_numpy(np.packbits((dense != 0).numpy(), axis=1, bitorder="little"))
            assert torch.equal(encodings.from_bitmask(mask, dense[dense != 0], shape), dense)
            checked += 1
    return checked


if __name__ == "__main__":
    install()
    print(globals()[f"check_{sys.argv[1]}"]())
