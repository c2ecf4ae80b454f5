import ctypes
import itertools
import os
import sys
import threading
import time
import types
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import torch.nn.functional as F

import sparsekit as sk
from sparsekit.backends.cpu import numba_base
from sparsekit.backends.source import runtime
from sparsekit.host import machine, torch_private
from sparsekit.kernels.cpu.frame.product import even_parts
from sparsekit.kernels.cpu.jit import openmp
from sparsekit.kernels.cpu.jit.threads import Threads

from ..helpers import NUMBA, run_python, small_integers, threads, weight_for


def integer_weight(backend, shape=(600, 200)):
    return (weight_for(backend, shape) != 0) * small_integers(shape)


def test_a_library_without_openmp_falls_back(monkeypatch):
    monkeypatch.setattr(openmp, "WINDOWS_LIBRARIES", ["no such library"])
    assert Threads("no such library").kind == "Python threads"


@pytest.mark.parametrize("backend", NUMBA)
def test_python_threads_give_the_same_answers(backend, monkeypatch):
    monkeypatch.setattr(runtime().threads, "_openmp", None)
    monkeypatch.setattr(numba_base, "THREAD_WORTH", 1e-9)
    weight, x = integer_weight(backend), small_integers((70, 200))
    with threads(5):
        assert torch.equal(sk.linear(x, sk.prepare(weight, backend=backend)), F.linear(x, weight))


def test_many_callers_share_one_weight():
    weight = integer_weight("numba")
    packed = sk.prepare(weight, backend="numba")
    inputs = [small_integers((rows, 200)) for rows in (1, 3, 17, 64, 200) * 40]
    with ThreadPoolExecutor(8) as pool:
        outputs = list(pool.map(lambda x: sk.linear(x, packed), inputs))
    assert all(torch.equal(y, F.linear(x, weight)) for x, y in zip(inputs, outputs, strict=True))


PREAMBLE = """
        import os, numpy, torch, sparsekit as sk
        from sparsekit.weights.synthetic import pruned
        torch.set_num_threads(3)
        packed, x = sk.prepare(pruned((900, 300), 0.8), backend="numba"), torch.randn(100, 300)
        y = sk.linear(x, packed).numpy()
"""


@pytest.mark.skipif(not hasattr(os, "fork"), reason="this system cannot fork")
@pytest.mark.slow
def test_a_forked_child_can_go_on():
    run_python(
        PREAMBLE
        + """
        if (child := os.fork()) == 0:
            os._exit(0 if numpy.array_equal(sk.linear(x, packed).numpy(), y) else 1)
        assert os.waitpid(child, 0)[1] == 0
        assert torch.get_num_threads() == 3
        """
    )


@pytest.mark.slow
def test_a_team_smaller_than_requested_does_all_the_work():
    check = (
        "        assert numpy.allclose(y, x.numpy() @ pruned((900, 300), 0.8).numpy().T, atol=1e-4)"
    )
    run_python(PREAMBLE + check, OMP_THREAD_LIMIT=1)


def test_a_small_weight_is_packed_and_unpacked_on_one_thread(monkeypatch):
    shares, launcher = [], Threads.launcher
    monkeypatch.setattr(
        Threads, "launcher", lambda *args: shares.append(args[3]) or launcher(*args)
    )
    for side, expected in [(256, 1), (2048, 2)]:
        shares.clear()
        with threads(2):
            sk.prepare(weight_for("numba", (side, side)), backend="numba_bitmask_gemm").to_dense()
        assert set(shares) == {expected}


def test_after_ctrl_c_no_helper_is_still_at_work():
    working, finished, caller = threading.Event(), [], threading.get_ident()

    def run(job):
        if threading.get_ident() == caller:
            working.wait()
            raise KeyboardInterrupt
        working.set()
        time.sleep(0.1)
        finished.append(job)

    with pytest.raises(KeyboardInterrupt):
        Threads().launcher(types.SimpleNamespace(run=run), b"", 2, 2)(b"job")
    assert len(finished) == 1


def test_microsofts_interface_gets_the_team_and_the_job():
    """Stand-ins in C, with the library's signatures. `.ci/wine` runs the library itself."""
    seen, address = [], ctypes.c_void_p(1 << 40)
    fork = ctypes.CFUNCTYPE(None, ctypes.c_int, ctypes.c_int, ctypes.c_void_p, ctypes.c_char_p)
    library = types.SimpleNamespace(
        _vcomp_set_num_threads=ctypes.CFUNCTYPE(None, ctypes.c_int)(seen.append),
        _vcomp_fork=fork(lambda *arguments: seen.append(arguments)),
        omp_get_thread_num=ctypes.CFUNCTYPE(ctypes.c_int)(int),
    )
    openmp.by_microsoft_names(library).parallel(address, b"job", 3, 0)
    assert seen == [3, (1, 1, address.value, b"job")]


def test_a_kernel_runs_on_every_thread_of_torchs_own_team():
    if "OpenMP" not in torch.__config__.parallel_info().partition("parallel backend")[2]:
        pytest.skip("this torch does not use OpenMP")
    found, numbers = openmp.find(torch_private.library_path()), []
    number = ctypes.CFUNCTYPE(ctypes.c_int)(found.thread_number)
    kernel = ctypes.CFUNCTYPE(None, ctypes.c_char_p)(lambda job: numbers.append((number(), job)))
    found.parallel(ctypes.cast(kernel, ctypes.c_void_p), b"job", 3, 0)
    assert sorted(numbers) == [(0, b"job"), (1, b"job"), (2, b"job")]
    assert runtime().threads.kind == "OpenMP"


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux" or machine.cpu_count() < 2, reason="needs two CPUs")
def test_helpers_do_not_inherit_the_place_that_openmp_binds_the_main_thread_to():
    code = """
        import os, threading, types
        cpus = os.sched_getaffinity(0)
        import torch
        from sparsekit.host import machine
        from sparsekit.kernels.cpu.jit.threads import Threads
        assert os.sched_getaffinity(0) < cpus and machine.cpu_count() == len(cpus)
        both, seen = threading.Barrier(2), []
        def run(job):
            seen.append(os.sched_getaffinity(0))
            both.wait()
        Threads().launcher(types.SimpleNamespace(run=run), b"", 2, 2)(b"job")
        assert cpus in seen
    """
    run_python(code, OMP_PROC_BIND="close")


@pytest.mark.parametrize("team", [2, 16, 64])
def test_threads_get_nearly_equal_numbers_of_units(team):
    for units, wanted in itertools.product(range(1, 300), range(1, team + 1)):
        parts = even_parts(units, wanted, team)
        most = -(-units // parts)
        assert parts <= min(units, team)
        assert (parts - 1) * most < units  # one thread fewer would take longer
        assert most <= -(-units // wanted)
