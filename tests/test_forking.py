"""A fork or Ctrl-C while sparsekit is at work. A failure would hang, so each runs apart."""

import sys

import pytest

from .helpers import run_python

pytestmark = [pytest.mark.slow, pytest.mark.skipif(sys.platform != "linux", reason="it forks")]

SETUP = """
        import faulthandler, os, signal, threading, time, traceback, torch
        torch.set_num_threads(2)
        def linear(width):
            layer = torch.nn.Linear(width, width).requires_grad_(False)
            layer.weight[torch.rand(width, width) < 0.9] = 0
            return layer
        def check(layer, stock):
            x = torch.ones(stock.in_features)
            assert torch.allclose(layer(x), stock(x), atol=1e-4)
        def in_a_child(work):
            if (child := os.fork()) == 0:
                try:
                    faulthandler.dump_traceback_later(200, exit=True)
                    work()
                    os._exit(0)
                except BaseException:
                    traceback.print_exc()
                    os._exit(1)
            assert os.waitpid(child, 0)[1] == 0
"""


@pytest.mark.parametrize("imports", ["", "import sparsekit", "from sparsekit import convert"])
def test_a_child_whose_parent_has_only_run_torch(imports):
    """The child keeps torch's thread count, so starting that OpenMP team would hang it."""
    run_python(
        SETUP
        + f"""
        small, large, x = linear(16), linear(1024), torch.ones(64, 1024)
        expected = large(x).numpy()
        torch.ones(1 << 22).sin()
        {imports}
        def work():
            import sparsekit as sk
            for backend in (None, "numba"):
                check(sk.SparseLinear.from_linear(small, backend=backend), small)
            y = sk.linear(x, sk.prepare(large.weight, backend="numba"), large.bias)
            assert abs(y.numpy() - expected).max() < 1e-4
        in_a_child(work)
        """
    )


@pytest.mark.parametrize(
    "step", ["sparsekit.weights.matrix.raw_bits", "sparsekit.kernels.cpu.jit.runtime.words"]
)
def test_a_fork_while_another_thread_packs(step):
    run_python(
        SETUP
        + f"""
        import sparsekit as sk
        from unittest import mock
        layer = sk.SparseLinear.from_linear(stock := linear(64), backend="numba")
        layer.state_dict()
        arrived, forked = threading.Event(), threading.Event()
        def stall(*args):
            patch.stop(), arrived.set(), forked.wait()
            raise KeyboardInterrupt
        (patch := mock.patch({step!r}, stall)).start()
        threading.excepthook = lambda _: None
        threading.Thread(target=check, args=(layer, stock)).start()
        assert arrived.wait(200), "packing no longer takes this step"
        in_a_child(lambda: (check(layer, stock), check(sk.convert(stock, backend="numba"), stock)))
        forked.set()
        check(layer, stock)
        """
    )


COMPILING = """
        import sparsekit as sk
        from sparsekit.kernels.cpu.jit import tracer
        layer = sk.SparseLinear.from_linear(stock := linear(64), backend="numba_bitmask_gemv")
        arrived, wrap = threading.Event(), tracer._wrap
        def in_the_compiler(*args):
            if not arrived.is_set():
                arrived.set(), time.sleep(0.5)
            return wrap(*args)
        tracer._wrap = in_the_compiler
"""


def test_a_fork_while_another_thread_compiles():
    code = """
        threading.Thread(target=check, args=(layer, stock)).start()
        arrived.wait()
        in_a_child(lambda: (check(layer, stock), layer.state_dict()))  # which compiles another
    """
    run_python(SETUP + COMPILING + code, SPARSEKIT_NO_CACHE=1)


def test_ctrl_c_while_compiling():
    code = """
        press = lambda: (arrived.wait(), os.kill(os.getpid(), signal.SIGINT))
        threading.Thread(target=press).start()
        signal.signal(signal.SIGINT, signal.default_int_handler)
        try:
            check(layer, stock)
        except KeyboardInterrupt:
            check(layer, stock)
        else:
            raise AssertionError("the interrupt was lost")
        assert layer.plan(1).backend == "numba_bitmask_gemv"
    """
    run_python(SETUP + COMPILING + code, SPARSEKIT_NO_CACHE=1)
