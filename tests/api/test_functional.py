import copy
import pickle
import tracemalloc

import numpy as np
import pytest
import scipy.sparse
import torch
import torch.nn.functional as F
from torch._subclasses import FakeTensorMode
from torch.autograd import forward_ad
from torch.utils.flop_counter import FlopCounterMode

import sparsekit as sk
from sparsekit.api import raw_weights
from sparsekit.backends import torch_csr
from sparsekit.backends.cpu import onednn
from sparsekit.backends.registry import unavailable
from sparsekit.host.torch_private import shortcuts
from sparsekit.ops.planned import REMEMBERED
from sparsekit.weights.matrix import as_matrix
from sparsekit.weights.synthetic import pruned

from ..helpers import CPU_BACKENDS, assert_product, run_python, weight_for

WEIGHT = pruned((20, 24), 0.7)
FORMS = {
    "tensor": lambda w: w,
    "ndarray": lambda w: w.numpy(),
    "coo": lambda w: w.to_sparse(),
    "scipy": lambda w: scipy.sparse.csr_array(w.numpy()),
    "prepared": lambda w: sk.prepare(w, backend="numba"),
}


@pytest.fixture(params=FORMS)
def weight(request):
    return FORMS[request.param](WEIGHT)


@pytest.mark.slow
def test_linear_takes_any_weight(weight):
    x, bias = torch.randn(2, 5, 24), torch.randn(20)
    assert_product(sk.linear(x, weight, bias), x, WEIGHT, bias)


@pytest.mark.parametrize("shape", [(), (1,), (5, 1), (5, 20)])
def test_a_bias_broadcasts(weight, shape):
    x, bias = torch.randn(5, 24), torch.randn(shape)
    for _ in range(2):
        assert_product(sk.linear(x, weight, bias), x, WEIGHT, bias)


@pytest.mark.parametrize("shape", [(24,), (24, 1), (24, 7), (24, 0), (3, 24, 7)])
def test_matmul_returns_the_kind_of_b(weight, shape):
    b = torch.randn(shape)
    torch.testing.assert_close(sk.matmul(weight, b), WEIGHT @ b)
    result = sk.matmul(weight, b.numpy())
    assert type(result) is np.ndarray
    np.testing.assert_allclose(result, WEIGHT @ b, atol=1e-5)


@pytest.mark.slow
def test_matmul_promotes_as_scipy_does():
    a, b = scipy.sparse.csr_array(np.array([[0, 2], [3, 0]])), np.array([0.5, 0.25])
    b.flags.writeable = False
    assert sk.matmul(a, b).tolist() == [0.5, 1.5]
    assert sk.matmul(a.astype(np.float32), b).dtype == np.float64
    assert sk.matmul(sk.prepare(a.astype(float)), np.array([1, 1])).tolist() == [2, 3]


def test_matmul_never_rounds_b_to_suit_a_prepared_weight():
    b = np.full(24, 1 + 2.0**-40)
    y = sk.matmul(sk.prepare(WEIGHT, rows=np.array(1)), b)
    np.testing.assert_allclose(y, WEIGHT.double().numpy() @ b, rtol=0, atol=1e-14)


def test_matmul_names_both_shapes(weight):
    with pytest.raises(RuntimeError, match=r"\(20, 24\).*\(7, 24\).*24 rows"):
        sk.matmul(weight, torch.ones(7, 24))


@pytest.mark.slow
def test_a_huge_matrix_runs_in_memory_proportional_to_its_entries():
    random, side = np.random.default_rng(0), 100_000
    a = scipy.sparse.csr_array(
        (random.random(10**6), random.integers(side, size=(2, 10**6))), (side, side)
    )
    b = random.random((side, 3))
    for backend in (None, "numba"):
        tracemalloc.start()
        packed = sk.prepare(a, backend=backend)
        peak = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        assert packed.nbytes < 30 * a.nnz
        assert peak < 100 * a.nnz
        np.testing.assert_allclose(sk.matmul(packed, b), a @ b)
    np.testing.assert_allclose(sk.matmul(pickle.loads(pickle.dumps(packed)), b[:, 0]), a @ b[:, 0])
    with pytest.raises(sk.UnsupportedError, match="nearly empty"):
        sk.prepare(a, backend="numba_bitmask_gemm")


@pytest.mark.parametrize("backend", CPU_BACKENDS)
@pytest.mark.slow
def test_a_prepared_weight_is_a_snapshot_and_survives_copying(backend):
    weight, x = weight_for(backend, (20, 24)), torch.randn(3, 24)
    source = weight.clone()
    packed = sk.prepare(source, backend=backend)
    source.fill_(9)
    packed.to_dense().fill_(9)
    for twin in (packed, copy.deepcopy(packed), pickle.loads(pickle.dumps(packed))):
        assert twin.plan(3).backend == backend
        assert_product(sk.linear(x, twin), x, weight)


def test_a_raw_weight_is_never_cached_and_pays_for_its_packing():
    weight, x = pruned((1024, 1024), 0.95), torch.ones(1, 1024)
    sk.linear(x, weight)
    weight.data.zero_()
    assert not sk.linear(x, weight).any()
    matrix = as_matrix(pruned((1024, 1024), 0.95))
    chosen = [
        raw_weights._pack_for_one_call(matrix, rows, False).plan(rows).backend
        for rows in (1, 100_000)
    ]
    assert chosen[0] in ("dense", "dense_simd")  # neither packs
    assert chosen[1].startswith("numba")


@pytest.mark.slow
def test_gradients_flow_to_x_bias_and_a_raw_weight():
    x, bias, weight = (
        t.double().requires_grad_() for t in (torch.randn(2, 3, 24), torch.randn(20), WEIGHT)
    )
    packed = sk.prepare(weight, backend="numba")
    assert torch.autograd.gradcheck(lambda x, bias: sk.linear(x, packed, bias).relu_(), (x, bias))
    assert torch.autograd.gradgradcheck(lambda x: sk.linear(x, packed) ** 2, (x,))
    assert torch.autograd.gradcheck(sk.linear, (x, weight, bias))


@pytest.mark.filterwarnings("ignore:.*torch.jit", "ignore:.*trace")
def test_transforms_and_tracers_see_the_product_even_after_a_direct_call():
    packed, x, other = sk.prepare(WEIGHT, backend="numba"), torch.randn(5, 24), torch.randn(5, 24)

    def product(x):
        return sk.linear(x, packed)

    product(x)
    torch.testing.assert_close(
        torch.vmap(product)(torch.stack([x, other]))[1], F.linear(other, WEIGHT)
    )
    torch.testing.assert_close(torch.func.jacrev(product)(x[0]), WEIGHT)
    if hasattr(torch.jit, "trace"):  # before torch 2.16
        torch.testing.assert_close(torch.jit.trace(product, x)(other), F.linear(other, WEIGHT))
    with forward_ad.dual_level():
        tangent = forward_ad.unpack_dual(product(forward_ad.make_dual(x, other))).tangent
    torch.testing.assert_close(tangent, F.linear(other, WEIGHT))
    with FlopCounterMode(display=False) as counter:
        product(x)
    assert counter.get_total_flops() == 2 * 5 * 24 * 20
    with torch.autocast("cpu"):
        assert product(x).dtype == torch.bfloat16


@pytest.mark.parametrize("with_shortcuts", [True, False])
def test_operands_of_one_shape_may_differ_in_every_other_way(with_shortcuts, monkeypatch):
    if not with_shortcuts:
        monkeypatch.setattr(shortcuts, "_outcomes", {"guards": False, "allocation": False})
    packed, x, bias = sk.prepare(WEIGHT, backend="numba"), torch.randn(24, 24), torch.randn(40)
    for odd_x in (x.T, torch._neg_view(x), x[:1].expand(24, 24), x.clone()):
        for odd_bias in (bias[::2], torch._neg_view(bias[:20]), bias[:1], None):
            sk.linear(x, packed, bias[:20])
            assert_product(sk.linear(odd_x, packed, odd_bias), odd_x, WEIGHT, odd_bias)
    assert bool(packed._planned.routes) == with_shortcuts


def test_ever_new_row_counts_are_not_remembered_for_ever():
    packed = sk.prepare(WEIGHT, backend="numba")
    for rows in range(1, 3 * REMEMBERED):
        sk.linear(torch.ones(rows, 24), packed)
    assert (
        max(map(len, (packed._planned._plans, packed._planned._runs, packed._planned.routes)))
        <= REMEMBERED
    )


def test_an_impossible_budget_warns_and_holds_the_smallest():
    weight = pruned((256, 256), 0.5)
    with pytest.warns(UserWarning, match="memory_budget=0.1"):
        packed = sk.prepare(weight, memory_budget=0.1)
    assert packed.nbytes < 0.6 * weight.nbytes


@pytest.mark.parametrize("backend", ["dense", "dense_packed", "torch_csr", "numba"])
def test_a_weight_prepared_in_inference_mode_works_outside_it(backend):
    with torch.inference_mode():
        packed = sk.prepare(2 * torch.eye(8), backend=backend)
    sk.linear(x := torch.ones(8, requires_grad=True), packed).sum().backward()
    assert x.grad.tolist() == packed.to_dense().sum(0).tolist() == [2] * 8


@pytest.mark.slow
def test_nothing_leaks_into_torch_or_the_terminal():
    done = run_python("""
        import logging, warnings, torch, sparsekit as sk
        logging.getLogger("sparsekit").setLevel(logging.ERROR)
        weight = torch.eye(300)
        sk.explain, sk.SparseLinear
        torch.set_num_threads(3)
        before = torch.get_rng_state().tolist(), list(warnings.filters)
        for backend in ("torch_csr", "numba", None):
            packed = sk.prepare(weight, backend=backend, rows=40, measure=True)
            sk.linear(torch.ones(40, 300), packed), packed.to_dense()
        assert (torch.get_rng_state().tolist(), list(warnings.filters)) == before
        assert torch.get_num_threads() == 3
    """)
    assert done.stdout == done.stderr == ""


@pytest.mark.parametrize(
    "mode", [lambda: torch.autocast("cpu"), torch.inference_mode, FakeTensorMode]
)
def test_no_mode_makes_a_library_look_absent(mode):
    for name, module in [("torch_csr", torch_csr), ("dense_packed", onednn)]:
        usual = unavailable(name, torch.float32)
        module._missing.cache_clear()
        with mode():
            assert unavailable(name, torch.float32) == usual
