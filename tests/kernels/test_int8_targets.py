"""The int8 kernels for every instruction set: run where this CPU has it, and else emulated."""

import llvmlite.binding as llvm
import pytest
import torch
from llvmlite import ir

import sparsekit as sk
from sparsekit.backends.registry import BACKENDS
from sparsekit.kernels.cpu.jit import compiler, tracer
from sparsekit.kernels.cpu.jit.target import PRECISIONS, Target, host_target
from sparsekit.kernels.cpu.simd.int8 import ByteSimd

from ..backends.exact_int8 import assert_exact, whole_inputs, whole_weight
from ..helpers import EVERY_INT8_BACKEND, assert_int8_product, problem
from .targets import ARM, AVX2, AVX512, ICE_LAKE, X86, pose_as

TARGETS = {  # and instructions that must be used
    "ice lake": (Target(X86, "x86-64", ICE_LAKE), "vpdpbusd vpermb vpexpandb"),
    "cascade lake": (Target(X86, "x86-64", f"{AVX512},+avx512vnni"), "vpdpbusd vpshufb"),
    "skylake": (Target(X86, "x86-64", AVX512), "vpmaddubsw vpshufb"),
    "alder lake": (Target(X86, "x86-64", f"{AVX2},+avxvnni"), "vpdpbusd vpshufb"),
    "haswell": (Target(X86, "x86-64", AVX2), "vpmaddubsw vpsignb vpshufb"),
    "core 2": (Target(X86, "x86-64", "+ssse3"), "pmaddubsw psignb pshufb"),
    "sse2": (Target(X86, "x86-64", "+sse2"), "pmullw"),
    "neon with sdot": (Target(ARM, "generic", "+neon,+dotprod"), "sdot tbl"),
    "neon": (Target(ARM, "generic", "+neon"), "smull tbl"),
}
ALWAYS_EMULATED = ["ice lake", "haswell"]  # so that the emulation is itself tested on every host


@pytest.fixture(
    params=[*((n, False) for n in TARGETS), *((n, True) for n in ALWAYS_EMULATED)], ids=str
)
def target(request, monkeypatch):
    name, is_emulated = request.param
    return pose_as(TARGETS[name][0], monkeypatch, is_emulated)


@pytest.mark.slow
@pytest.mark.parametrize("backend", EVERY_INT8_BACKEND)
def test_the_kernels_are_exact_and_keep_the_bound(target, backend):
    if "wide" in backend and target.has("avx512vbmi"):
        with pytest.raises(sk.UnsupportedError, match="wider still"):
            sk.prepare(torch.ones(4, 4), backend=backend, quantize="int8")
        return
    for shape, sparsity, least in [((70, 1101), 0.5, 1), ((33, 200), 0, 120), ((5, 900), 0.97, 1)]:
        weight = whole_weight(torch.rand(shape) >= sparsity, least)
        packed = sk.prepare(weight, backend=backend, quantize="int8")
        assert torch.equal(packed.to_dense(), weight)
        for rows in [*range(1, 18), 40]:
            x, bias = whole_inputs(rows, shape[1]), torch.randn(shape[0])
            assert_exact(sk.linear(x, packed, bias), x, weight, bias)
        x[::2, 3] *= 1e4
        for some in (x, x[:1]):
            assert_int8_product(sk.linear(some, packed), some, weight)


def every_operation(simd, memory):
    done = tracer.Variable(0)
    weights = simd.expand(memory, memory + 64, done)
    inputs = simd.fetch(memory + 128, simd.load_positions(memory + 256))
    if simd.window == 16:
        inputs += simd.fetch_wide(memory + 384, simd.load_wide_positions(memory + 448))
    sums = simd.add_signed_dots((memory + 320).read(simd.sums), weights, inputs)
    if simd.has_vnni or simd.adds_pairs:
        sums = simd.add_unsigned_dots(sums, simd.splat_quad(memory + done), weights)
    memory.write(sums)


@pytest.mark.parametrize("name", TARGETS)
def test_the_vector_layer_compiles_to_the_real_instructions(name):
    target, instructions = TARGETS[name]
    module = ir.Module()
    kind = ir.FunctionType(ir.VoidType(), [tracer.I8.as_pointer()])
    function = ir.Function(module, kind, "operations")
    emit = ir.IRBuilder(function.append_basic_block())
    token = tracer._builder.set(emit)
    try:
        every_operation(ByteSimd(target), tracer.Pointer(function.args[0], tracer.I8))
    finally:
        tracer._builder.reset(token)
    emit.ret_void()
    llvm.initialize_all_targets()
    llvm.initialize_all_asmprinters()
    try:
        kind_of_machine = llvm.Target.from_triple(target.triple)
    except RuntimeError:
        pytest.skip(f"this build of LLVM cannot compile for {target.triple}")
    machine = kind_of_machine.create_target_machine(target.cpu, target.features)
    assembly = machine.emit_assembly(llvm.parse_assembly(str(module)))
    assert [each for each in instructions.split() if each not in assembly] == []


@pytest.mark.slow
@pytest.mark.skipif(host_target().is_arm, reason="it reads x86 assembly")
@pytest.mark.parametrize("backend", ["numba_int8_bitmask", "numba_int8_windows"])
def test_zen_4_fetches_its_weights_into_l2(backend, cross_compiling):
    chosen = BACKENDS[backend].tiling(problem())
    target = Target(host_target().triple, "znver4", ICE_LAKE)
    assembly = compiler.assembly(chosen.recipe, target, PRECISIONS["float32"], *chosen.settings)
    assert "prefetcht1" in assembly
    assert "prefetcht0" not in assembly
