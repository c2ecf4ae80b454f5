"""The float kernels' paths for each CPU: run where this one can, and else emulated."""

import dataclasses
import itertools

import pytest
import torch
import torch.nn.functional as F

import sparsekit as sk
from sparsekit.backends.contract import host_cpu
from sparsekit.backends.registry import BACKENDS
from sparsekit.backends.source import Source
from sparsekit.kernels.cpu.frame.interleaved_reads import WIDE_ROW
from sparsekit.kernels.cpu.jit import compiler
from sparsekit.kernels.cpu.jit.target import PRECISIONS, Target, host_target
from sparsekit.kernels.cpu.simd import bfloat16_pairs
from sparsekit.planning.analysis import problem_of
from sparsekit.weights.matrix import as_matrix

from ..helpers import assert_product, problem, small_integers, weight_for
from ..images import GEOMETRIES, convolution, exact
from .targets import AVX2, ICE_LAKE, X86, ZEN_4, pose_as

pytestmark = pytest.mark.slow

TARGETS = {
    "ice lake": Target(X86, "x86-64", ICE_LAKE),
    "zen 4": Target(X86, "znver4", ZEN_4),
    "zen 5": Target(X86, "znver5", ZEN_4),
    "zen 3": Target(X86, "znver3", AVX2),
    "sapphire rapids": Target(X86, "x86-64", f"{ZEN_4},+amx-bf16"),
}
PAIRED = ["dense_simd", "numba_bitmask_gemv", "numba_bitmask_gemm"]
COUPLED = ["numba_lists_gemm_128", "numba_lists_block_128", "numba_2_4_gemm", "numba_2_4_gemv"]
LOOKED_UP = ["numba_lists_gemv_64", "numba_lists_gemv_128"]
LEFTOVER = 0, 1, 2, 3, 4, 9
ROWS = [*range(1, 22), *(16 * vectors + more for vectors in range(2, 11) for more in LEFTOVER)]


def shape_for(backend):
    """As uneven as the backend allows. `dense_simd` has panels only for a taller, even weight."""
    if backend == "dense_simd":
        return 69, 294
    return (36, 204) if backend in [*COUPLED[1:], "numba_2_4_tiled"] else (37, 203)


@pytest.mark.parametrize(
    ("target", "dtype", "backend"),
    [
        *(("zen 4", "bfloat16", backend) for backend in PAIRED),  # dot products
        *(("zen 4", "bfloat16", backend) for backend in COUPLED),  # of any two columns
        *(("zen 4", "bfloat16", backend) for backend in LOOKED_UP),  # likewise, as words
        ("zen 4", "float32", "numba_lists_gemv_128"),  # two words for each input
        ("zen 4", "float16", "numba_lists_gemv_64"),
        ("zen 4", "float32", "numba_bitmask_gemv"),  # up to four rows in registers
        ("zen 5", "float32", "numba_lists_gemm_64"),  # up to four leftover rows, as words
        ("zen 5", "float16", "numba_lists_gemm_128"),  # up to three
        ("zen 5", "bfloat16", "numba_lists_gemm_64"),  # these all load their indices early
        ("zen 5", "bfloat16", "numba_lists_block_128"),
        ("zen 5", "float32", "numba_lists_tiled_64"),
        ("zen 4", "float32", "numba_lists_tiled_64"),  # tiles of two rows, on lists
        ("ice lake", "float16", "numba_lists_tiled_64"),  # and of three
        ("zen 5", "float32", "numba_2_4_tiled"),  # likewise, on pairs
        ("ice lake", "float16", "numba_2_4_tiled"),
        ("zen 4", "float32", "numba_bitmask_gemm"),  # tiles of two rows
        ("ice lake", "float32", "numba_bitmask_gemm"),  # tiles of three
        ("ice lake", "float16", "numba_bitmask_gemv"),  # the 16-bit expand
        ("ice lake", "float32", "dense_simd"),
        ("ice lake", "float16", "dense_simd"),  # panels, on weights that are widened first
        ("ice lake", "bfloat16", "dense_simd"),
        ("ice lake", "float32", "numba_lists_gemm_64"),  # leftover rows, looked up
        ("ice lake", "bfloat16", "numba_lists_gemv_128"),  # two rows in each lane
        ("ice lake", "bfloat16", "numba_lists_gemm_64"),
        ("ice lake", "float32", "numba_2_4_gemm"),  # leftover rows, picked
        ("zen 3", "float32", "numba_lists_gemv_128"),  # lane by lane
        ("zen 3", "float32", "numba_bitmask_gemv"),  # centred loads
        ("zen 3", "float32", "numba_lists_gemv_64"),  # byte planes
        ("zen 3", "bfloat16", "numba_lists_gemv_128"),
        ("zen 3", "float16", "numba_lists_gemv_64"),
        ("zen 3", "bfloat16", "dense_simd"),  # widened once
    ],
)
def test_every_row_count_is_exact(target, dtype, backend, monkeypatch):
    pose_as(TARGETS[target], monkeypatch)
    dtype, shape = getattr(torch, dtype), shape_for(backend)
    weight = (weight_for(backend, shape, 0.4) != 0) * small_integers(shape, dtype)
    x, bias = small_integers((max(ROWS), shape[1]), dtype), small_integers(shape[:1], dtype)
    exact = F.linear(x.double(), weight.double(), bias.double()).to(dtype)
    packed = sk.prepare(weight, backend=backend)
    assert torch.equal(packed.to_dense(), weight)
    assert [n for n in ROWS if not torch.equal(sk.linear(x[:n], packed, bias), exact[:n])] == []


@pytest.mark.parametrize(
    ("target", "dtype", "backend"),
    [
        ("zen 4", "bfloat16", "numba_bitmask_gemm"),  # two columns in a lane
        ("zen 4", "bfloat16", "numba_lists_gemm_128"),  # and then parted
        ("ice lake", "float32", "numba_bitmask_gemm"),  # masked loads
        ("zen 4", "float32", "numba_lists_tiled_64"),
        ("zen 3", "float16", "numba_lists_gemm_64"),  # whole loads, but at the buffer's ends
    ],
)
def test_every_geometry_of_a_convolution_is_exact(target, dtype, backend, monkeypatch):
    pose_as(TARGETS[target], monkeypatch)
    for settings, shape in GEOMETRIES:
        stock = convolution(backend, shape[1], 37, dtype=getattr(torch, dtype), **settings)
        x = small_integers(shape, stock.weight.dtype)
        expected = exact(stock, x)
        assert torch.equal(sk.convert(stock, backend=backend)(x), expected), settings


@pytest.mark.parametrize(
    ("target", "dtype", "backend", "width"),
    [
        ("zen 3", "bfloat16", "dense_simd", 108),
        ("zen 3", "float32", "numba_2_4_gemv", 108),
        ("zen 5", "bfloat16", "dense_simd", WIDE_ROW + 550),
        ("zen 5", "float32", "dense_simd", WIDE_ROW),
    ],
)
def test_streams_give_every_output_of_a_weight_of_any_height(
    target, dtype, backend, width, monkeypatch
):
    """The last streams are short or empty, and the tallest weight is cut into several units."""
    pose_as(TARGETS[target], monkeypatch)
    dtype = getattr(torch, dtype)
    for height in [*range(1, 20), 47, 65, 240, 241, 257, 279, 300, 2053]:
        shape = height, width
        weight = (weight_for(backend, shape, 0.1) != 0) * small_integers(shape, dtype)
        x, bias = small_integers((7, width), dtype), small_integers((height,), dtype)
        exact = F.linear(x.double(), weight.double(), bias.double()).to(dtype)
        packed = sk.prepare(weight, backend=backend)
        for rows in (1, 2, 5, 6, 7):
            assert torch.equal(sk.linear(x[:rows], packed, bias), exact[:rows]), (height, rows)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16], ids=str)
def test_shared_stretches_take_each_column_once(dtype, monkeypatch):
    """From less than a vector to several stretches, with and without a partial vector."""
    pose_as(TARGETS["zen 5"], monkeypatch)
    for width in (5, 32, 752, 768, 777, 1536, 1567, 2600):
        weight, x = small_integers((21, width), dtype), small_integers((13, width), dtype)
        exact = F.linear(x.double(), weight.double()).to(dtype)
        packed = sk.prepare(weight, backend="dense_simd")
        for rows in (5, 6, 13):
            assert torch.equal(sk.linear(x[:rows], packed), exact[:rows]), (width, rows)


@pytest.mark.parametrize("backend", ["numba_lists_gemm_128", "dense_simd"])
def test_a_block_is_stored_in_runs_of_outputs_and_halves_of_a_vector(backend, monkeypatch):
    pose_as(TARGETS["zen 5"], monkeypatch)
    for height in (127, 128, 144, 300, 1111):
        weight, x = (
            small_integers((height, 40), torch.float32),
            small_integers((64, 40), torch.float32),
        )
        bias = torch.arange(height, dtype=torch.float32)
        packed = sk.prepare(weight, backend=backend)
        for rows in (8, 24, 25, 47, 56, 57, 64):
            y = sk.linear(x[:rows], packed, bias)
            assert torch.equal(y, F.linear(x[:rows], weight, bias)), (height, rows)


@pytest.mark.parametrize(
    ("dtype", "depth"), [(torch.float32, 64), (torch.bfloat16, 128), (torch.float16, 128)], ids=str
)
def test_byte_planes_carry_every_bit_of_every_column(dtype, depth, monkeypatch):
    """Row r is 1 at column r, and at a last column whose input is zero, to make a pair."""
    pose_as(TARGETS["zen 3"], monkeypatch)
    weight, x = torch.eye(depth - 1, depth, dtype=dtype), torch.randn(40, depth).to(dtype)
    weight[:, -1], x[:, -1], x[0, :-1] = 1, 0, x[0, :-1] * torch.finfo(dtype).smallest_normal
    packed = sk.prepare(weight, backend=f"numba_lists_gemv_{depth}")
    assert torch.equal(sk.linear(x, packed), x[:, :-1])


@pytest.mark.parametrize(
    ("dtype", "backend"), [("float32", "numba_lists_gemv_128"), ("bfloat16", "numba_lists_gemv_64")]
)
def test_words_carry_every_bit_and_an_odd_entry_takes_no_partner(dtype, backend, monkeypatch):
    """Each row has one entry, so the values that follow a group's are the next group's."""
    pose_as(TARGETS["zen 4"], monkeypatch)
    dtype = getattr(torch, dtype)
    weight, x = torch.eye(129, 128, dtype=dtype), torch.randn(4, 128).to(dtype)
    weight[-1, -1] = torch.inf
    y = sk.linear(x, sk.prepare(weight, backend=backend))
    assert torch.equal(y[:, :-1], x)
    assert torch.equal(y[:, -1], x[:, -1] * torch.inf)


@pytest.mark.parametrize(
    ("dtype", "backend"),
    [
        ("float32", "numba_lists_gemm_64"),
        ("bfloat16", "numba_lists_gemm_128"),
        ("float32", "numba_lists_tiled_64"),
    ],
)
@pytest.mark.parametrize("rows_in_first_column_block", [0, 1, 32, 33, 48])
def test_a_row_that_a_first_column_block_leaves_out_keeps_no_earlier_sums(
    dtype, backend, rows_in_first_column_block, monkeypatch
):
    pose_as(TARGETS["zen 5"], monkeypatch)
    dtype = getattr(torch, dtype)
    full, x = small_integers((48, 200), dtype).abs() + 1, small_integers((64, 200), dtype)
    weight = full.clone()
    weight[rows_in_first_column_block:, :128] = 0
    packed = sk.prepare(weight, backend=backend)
    sk.linear(x, sk.prepare(full, backend=backend))  # which leaves its sums in the scratch
    assert torch.equal(sk.linear(x, packed), F.linear(x.double(), weight.double()).to(dtype))


def test_tiles_on_lists_tell_a_first_column_from_padding(monkeypatch):
    """Rows of every length, with and without column 0, which is also what padding names."""
    pose_as(TARGETS["zen 4"], monkeypatch)
    weight = small_integers((130, 64), torch.float32).abs() + 1
    weight = torch.cat([weight[:65].tril(-1), weight[65:].triu()])
    x = small_integers((70, 64), torch.float32)
    assert torch.equal(
        sk.linear(x, sk.prepare(weight, backend="numba_lists_tiled_64")), x @ weight.T
    )


@pytest.mark.parametrize("target", ["zen 5", "ice lake"])
def test_tiles_on_pairs_take_every_way_to_fill_four_columns(target, monkeypatch):
    """Each way lies above each, in widths that end anywhere in the first two column blocks."""
    pose_as(TARGETS[target], monkeypatch)
    ways = torch.tensor([way for way in itertools.product([0, 1], repeat=4) if sum(way) <= 2])
    kept = ways[torch.cartesian_prod(*[torch.arange(len(ways))] * 2).flatten()]
    dtype = torch.float32 if target == "zen 5" else torch.float16
    for width in (4, 28, 32, 36, 64, 68, 96, 100, 128):
        weight = kept.repeat(1, width // 4) * (small_integers((len(kept), width), dtype).abs() + 1)
        x = small_integers((100, width), dtype)
        y = sk.linear(x, sk.prepare(weight, backend="numba_2_4_tiled"))
        assert torch.equal(y, F.linear(x.double(), weight.double()).to(dtype)), width


@pytest.mark.parametrize("backend", ["numba_lists_tiled_64", "numba_2_4_tiled"])
def test_tiles_are_refused_with_sixteen_registers(backend, monkeypatch):
    pose_as(TARGETS["zen 3"], monkeypatch)
    with pytest.raises(sk.UnsupportedError, match="needs AVX-512"):
        sk.prepare(torch.eye(64), backend=backend)


def tiny_times_huge(rows, column, is_in_weight):
    """A weight and x whose last output is 2⁻³⁰, from one subnormal; all the others are zero."""
    weight, x = torch.zeros(20, 203), torch.zeros(rows, 203)
    tiny, huge = 2.0**-130, 2.0**100
    weight[-1, column], x[-1, column] = (tiny, huge) if is_in_weight else (huge, tiny)
    weight[:, :100:2] += 1  # enough non-zeros for leftover rows to go to the few-row method
    weight[:, 102:200] += 1
    return weight.bfloat16(), x.bfloat16()


@pytest.mark.parametrize("backend", PAIRED + LOOKED_UP)
@pytest.mark.parametrize("is_in_weight", [True, False])
def test_dot_products_lose_no_subnormal(backend, is_in_weight, monkeypatch):
    pose_as(TARGETS["zen 4"], monkeypatch)
    for column in (1, 100, 202):
        for rows in (1, 2, 5, 16, 17, 70):
            weight, x = tiny_times_huge(rows, column, is_in_weight)
            y = sk.linear(x, sk.prepare(weight, backend=backend))
            assert y[-1, -1] == 2.0**-30
            assert_product(y, x, weight)


@pytest.mark.parametrize("backend", [*COUPLED, "dense_simd"])
@pytest.mark.parametrize("is_in_weight", [True, False])
def test_couples_and_dense_panels_lose_no_subnormal(backend, is_in_weight, monkeypatch):
    pose_as(TARGETS["zen 4"], monkeypatch)
    shape = shape_for(backend)
    tiny, huge = (2.0**-130, 2.0**100)[:: 1 if is_in_weight else -1]
    for column in (1, 130, shape[1] - 1):
        for rows in (2, 16, 32, 65, 160):
            weight, x = torch.zeros(shape).bfloat16(), torch.zeros(rows, shape[1]).bfloat16()
            weight[:, 8::4], weight[-4:, column], x[-2:, column] = 1, tiny, huge
            y = sk.linear(x, sk.prepare(weight, backend=backend))
            assert y[-2:, -1].tolist() == [2.0**-30] * 2
            assert_product(y, x, weight)


@pytest.mark.parametrize("width", [203, WIDE_ROW + 550])
@pytest.mark.parametrize("tiny", [2.0**-133, -127 * 2.0**-133])
def test_a_dense_tile_that_meets_a_subnormal_adds_its_stretch_once(width, tiny, monkeypatch):
    """The smallest and the largest subnormal, in each row of a band, however it is read."""
    pose_as(TARGETS["zen 5"], monkeypatch)
    for row, column in enumerate((0, 77, width // 2, width - 1), start=4):
        weight, x = (
            small_integers((21, width), torch.bfloat16),
            small_integers((15, width), torch.bfloat16),
        )
        weight[:, column], weight[row], x[:, column] = 0, 0, 2.0**100
        weight[row, column] = tiny
        exact = F.linear(x.double(), weight.double()).bfloat16()
        packed = sk.prepare(weight, backend="dense_simd")
        for rows in range(1, 16):
            assert torch.equal(sk.linear(x[:rows], packed), exact[:rows]), (column, rows)


@pytest.mark.parametrize("backend", ["numba_bitmask_gemv", "numba_lists_gemv_64", "numba_2_4_gemv"])
def test_a_subnormal_is_noticed_when_a_layout_is_refilled(backend, monkeypatch):
    pose_as(TARGETS["zen 4"], monkeypatch)
    weight = torch.eye(64).bfloat16()
    weight[-1, -1] = 2.0**-130
    ordinary = (weight != 0).bfloat16()
    source = Source(as_matrix(ordinary))
    stored = BACKENDS[backend].layout.pack(source, problem_of(source.matrix), (1,))
    refilled = stored.refilled(weight, int(ordinary.count_nonzero()))
    assert (stored.fields.subnormals, refilled.fields.subnormals) == (0, 1)


def test_a_weight_of_odd_width_has_no_dense_panels_in_pairs(monkeypatch):
    """The last pair of each row would take in the first weight of the next."""
    pose_as(TARGETS["zen 4"], monkeypatch)
    weight, x = torch.ones(64, 33).bfloat16(), torch.ones(64, 33).bfloat16()
    weight[1, 0] = torch.inf
    assert sk.linear(x, sk.prepare(weight, backend="dense_simd"))[:, 0].tolist() == [33] * 64


@pytest.mark.parametrize("backend", ["numba_bitmask_gemv", "numba_lists_gemv_64"])
def test_a_dot_product_would_lose_a_subnormal_that_went_unnoticed(backend, monkeypatch):
    """So the test above can fail, even in emulation."""
    pose_as(TARGETS["zen 4"], monkeypatch)
    monkeypatch.setattr("sparsekit.backends.cpu.arrays.has_subnormals", lambda values: False)
    weight, x = tiny_times_huge(5, 1, is_in_weight=True)
    assert sk.linear(x, sk.prepare(weight, backend=backend))[-1, -1] == 0


def test_dot_products_are_for_bfloat16_on_a_cpu_without_amx():
    paired = [
        (name, precision.name)
        for name, target in TARGETS.items()
        for precision in PRECISIONS.values()
        if bfloat16_pairs.has_pair_products(target, precision)
    ]
    assert paired == [("zen 4", "bfloat16"), ("zen 5", "bfloat16")]


@pytest.mark.skipif(host_target().is_arm, reason="it reads x86 assembly")
@pytest.mark.parametrize(
    ("target", "dtype", "backend", "instructions"),
    [
        ("ice lake", "float16", "numba_bitmask_gemv", "vpexpandw"),
        ("ice lake", "float32", "numba_bitmask_gemm", "vexpandps"),
        ("zen 4", "bfloat16", "numba_bitmask_gemv", "vpexpandw vdpbf16ps prefetcht1"),
        ("zen 4", "bfloat16", "dense_simd", "vdpbf16ps"),
        ("zen 4", "bfloat16", "numba_2_4_gemm", "vpunpcklwd vdpbf16ps"),
        ("zen 4", "bfloat16", "numba_lists_gemv_64", "vpermt2w vdpbf16ps"),
    ],
)
def test_a_kernel_compiles_to_the_real_instructions(
    target, dtype, backend, instructions, cross_compiling
):
    target = dataclasses.replace(TARGETS[target], triple=host_target().triple)
    cpu = dataclasses.replace(host_cpu(), target=target)
    tiling = BACKENDS[backend].tiling(problem(dtype=getattr(torch, dtype), cpu=cpu))
    assembly = compiler.assembly(tiling.recipe, target, PRECISIONS[dtype], *tiling.settings)
    assert [each for each in instructions.split() if each not in assembly] == []
