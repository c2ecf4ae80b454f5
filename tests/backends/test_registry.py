import math

import pytest
import torch

import sparsekit as sk
from sparsekit.backends.registry import BACKENDS
from sparsekit.weights.synthetic import pruned

from ..helpers import CPU_BACKENDS, NUMBA, SEMI_STRUCTURED, problem
from . import counted_work


def test_the_fixed_names_are_there():
    assert sk.backend_names()[:5] == ["dense", "dense_packed", "torch_csr", *SEMI_STRUCTURED]
    assert NUMBA


@pytest.mark.parametrize("name", sk.backend_names())
@pytest.mark.parametrize("shape", [(0, 8), (8, 0), (1, 4), (4096, 11008)])
@pytest.mark.parametrize("sparsity", [0.0, 0.9, 1.0])
def test_work_is_finite_and_not_negative(name, shape, sparsity):
    for rows in (1, 3, 5000):
        work = BACKENDS[name].work(problem(shape, sparsity), rows)
        assert all(0 <= count < math.inf for count in work.values())


@pytest.mark.parametrize("name", sk.backend_names())
@pytest.mark.slow
def test_counted_work_changes_only_with_the_revision(name):
    backend = BACKENDS[name]
    recorded = counted_work.recorded().get(name, {}).get(str(backend.revision))
    assert recorded == counted_work.fingerprint(backend), (
        "stored prices no longer fit: raise its revision, and see tests/backends/counted_work.py"
    )


@pytest.mark.parametrize("name", CPU_BACKENDS)
def test_a_large_working_set_moves_reads_to_memory(name):
    alone, in_model = (
        BACKENDS[name].work(problem((256, 256), working_set=size), 1) for size in (0, 1 << 34)
    )
    assert alone["bytes_from_memory"] < 0.01 * alone["bytes_from_l2"]
    assert in_model["bytes_from_l2"] < 0.01 * in_model["bytes_from_memory"]


def test_a_small_layout_finds_its_code_no_colder_than_a_dense_one_does():
    for size in (1 << 19, 1 << 20, 1 << 21, 1 << 22):
        asked = problem((256, 256), 0.95, threads=1, working_set=size)
        assert len({BACKENDS[name].work(asked, 1)["cold_call"] for name in CPU_BACKENDS}) == 1


def test_only_dense_takes_other_devices():
    reasons = {name: backend.refusal(problem(device="mps")) for name, backend in BACKENDS.items()}
    assert [name for name, reason in reasons.items() if reason is None] == ["dense"]
    assert "mps" in reasons["numba_bitmask_gemm"]


@pytest.mark.parametrize(
    ("backend", "reason"), [("numba_2_4_gemv", "2:4"), ("numba_lists_block_128", "blocks")]
)
def test_a_forced_backend_is_never_substituted(backend, reason):
    with pytest.raises(sk.UnsupportedError, match=reason) as caught:
        sk.prepare(pruned((32, 32), 0.5), backend=backend)
    assert list(caught.value.reasons) == [backend]


def test_numba_means_the_best_of_our_kernels_even_without_zeros():
    packed = sk.prepare(torch.rand(32, 32) + 1, backend="numba")
    assert {packed.plan(rows).backend for rows in (1, 16, 500)} <= set(NUMBA)


def test_an_unknown_backend_gets_a_suggestion():
    with pytest.raises(ValueError, match=r"'torch_crs'.*Did you mean 'torch_csr'"):
        sk.prepare(torch.eye(3), backend="torch_crs")
