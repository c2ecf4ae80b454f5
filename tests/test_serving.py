"""What a server does to a layer, each in a process of its own, where it could crash or hang."""

import subprocess
import sys
import textwrap

import pytest
import torch

import sparsekit as sk
from sparsekit.host import machine
from sparsekit.kernels.cpu.frame import memory

from .helpers import NUMBA, run_python, weight_for

pytestmark = pytest.mark.slow
on_linux = pytest.mark.skipif(sys.platform != "linux", reason="it reads /proc, or forks")

LAYER = """
        import torch, sparsekit as sk
        from sparsekit.weights.synthetic import pruned
        stock = torch.nn.Linear(200, 600).requires_grad_(False)
        stock.weight.copy_(pruned((600, 200), 0.9).sign())
        stock.bias.fill_(1)
        layer = sk.SparseLinear.from_linear(stock, backend="numba")
        def inputs(rows):
            return torch.arange(rows * 200.0).view(rows, 200) % 7
"""


def test_eight_threads_share_a_layer_from_its_first_call():
    run_python(
        LAYER
        + """
        import sys, threading
        from concurrent.futures import ThreadPoolExecutor
        sys.setswitchinterval(1e-5)
        layer.load_state_dict(stock.state_dict())  # so that the first call also packs
        together = threading.Barrier(8)
        def serve(first):
            together.wait()
            counts = [1, 3, 17, 64, 129, 300][first % 6 :] * 20
            return [(rows, layer(inputs(rows))) for rows in counts]
        results = [each for part in ThreadPoolExecutor(8).map(serve, range(8)) for each in part]
        assert len({y.data_ptr() for _, y in results}) == len(results)
        assert all(torch.equal(y, stock(inputs(rows))) for rows, y in results)  # still, at the end
        """
    )


@on_linux
def test_workers_that_are_forked_or_spawned_after_warming_up(tmp_path):
    (tmp_path / "server.py").write_text(
        textwrap.dedent("""
        import multiprocessing, torch, sparsekit as sk

        class Rows(torch.utils.data.Dataset):
            def __init__(self, layer, x):
                self.layer, self.x = layer, x
            def __len__(self):
                return 3
            def __getitem__(self, i):
                return self.layer(self.x), self.layer.plan(50).backend

        def child(rows, expected):
            torch.set_num_threads(1)  # as nn.Linear needs after a fork
            y, backend = rows[0]
            assert torch.equal(y, expected) and backend.startswith("numba")

        if __name__ == "__main__":
        """)
        + textwrap.indent(textwrap.dedent(LAYER), "    ")
        + textwrap.indent(
            textwrap.dedent("""
            sk.warm_up(layer)
            rows, expected = Rows(layer, inputs(50)), stock(inputs(50))
            assert torch.equal(layer(rows.x), expected)
            for start in ("fork", "spawn"):
                context = multiprocessing.get_context(start)
                process = context.Process(target=child, args=(rows, expected))
                process.start(), process.join()
                assert process.exitcode == 0, start
            for y, backend in torch.utils.data.DataLoader(rows, None, num_workers=2):
                assert torch.equal(y, expected) and backend.startswith("numba")
            assert rows[0][1].startswith("numba")
            """),
            "    ",
        )
    )
    done = subprocess.run(
        [sys.executable, tmp_path / "server.py"], capture_output=True, text=True, timeout=300
    )
    assert done.returncode == 0, done.stderr


@on_linux
def test_the_process_is_left_as_it_was_and_needs_no_other_openmp(tmp_path):
    run_python(f"""
        import random, sys, warnings, torch
        def state():
            mapped = {{line.split()[-1] for line in open("/proc/self/maps")}}
            openmp = {{path for path in mapped if "omp" in path.replace("comp", "")}}
            generators = torch.get_rng_state().tolist(), random.getstate()
            return torch.get_num_threads(), generators, list(warnings.filters), openmp
        model = torch.nn.Sequential(torch.nn.Linear(300, 300))
        model[0].weight.data = torch.eye(300)
        torch.set_num_threads(3)
        before = state()
        import sparsekit as sk
        sk.warm_up(sk.convert(model, rows=40, measure=True))
        model[0].weight.data.mul_(2), model(torch.ones(40, 300))
        assert state() == before
        import sympy  # as torch does at its first operation on a subclass; it adds a filter
        before = state()
        model(torch.ones(40, 300, requires_grad=True)).sum().backward()
        sk.save(model, path := {str(tmp_path / "model.safetensors")!r})
        sk.explain(sk.restore(sk.load(model, path))), sk.explain(path)
        assert state() == before
        assert "transformers" not in sys.modules
    """)


@on_linux
def test_a_million_calls_at_changing_row_counts_leave_memory_flat():
    run_python("""
        import resource, torch, sparsekit as sk
        layer = sk.SparseLinear(4, 4, backend="numba").requires_grad_(False)
        x = torch.ones(30_000, 4)
        usual = [x[:rows] for rows in range(1, 101)]
        def resident():
            return int(open("/proc/self/statm").read().split()[1]) * resource.getpagesize()
        for turn in range(10_000):
            if turn == 1000:
                before = resident()
            for rows in usual:
                layer.forward(rows)
            if turn % 5 == 0:
                layer(x[: 30_000 - turn])  # a row count that it has never seen
        assert resident() - before < 2 << 20, resident() - before
    """)


@pytest.mark.parametrize("backend", [each for each in NUMBA if each != "numba_csr"])
def test_scratch_space_does_not_grow_with_the_rows(backend, monkeypatch):
    sizes, scratch = [], memory.scratch
    monkeypatch.setattr(memory, "scratch", lambda size: sizes.append(size) or scratch(size))
    packed = sk.prepare(weight_for(backend, (16, 64)), backend=backend)
    for rows in (*range(900, 1100, 8), 50_000):
        sk.linear(torch.ones(rows, 64), packed)
    assert sizes[-1] <= max(sizes[:-1])


def test_large_scratch_space_is_not_kept():
    small = memory.scratch(100)
    assert memory.scratch(memory.KEPT_SCRATCH + 1)[0] != small[0]
    assert memory.scratch(100) is small


@pytest.mark.skipif((machine.memory_bytes() or 0) < 16e9, reason="it needs 16 GB of memory")
def test_offsets_past_two_to_the_31():
    """Only the far ends hold anything, so a wrapped offset would read zeros or crash."""
    run_python("""
        import numpy, torch, sparsekit as sk
        def corner(n_out, n_in, entries=4):
            places = torch.arange(entries)
            indices = torch.stack([n_out - 1 - places % n_out, n_in - 1 - places // n_out * 4])
            ones = torch.ones(entries, dtype=torch.bfloat16)
            return torch.sparse_coo_tensor(indices, ones, (n_out, n_in), check_invariants=True)

        rows, side = 2**31 // 8192 + 17, 8192
        x = torch.from_numpy(numpy.zeros((rows, side), numpy.int16)).view(torch.bfloat16)
        x[-20:, -1] = 3
        for backend in ("numba_lists_gemv_deep", "numba_lists_gemm_deep"):
            y = sk.linear(x, sk.prepare(corner(4, side), backend=backend))
            assert (y[-20:] == 3).all() and y.count_nonzero() == 80, backend
        del x
        x = torch.full((rows, 4), 3, dtype=torch.bfloat16)
        y = sk.linear(x, sk.prepare(corner(side, 4), backend="numba_lists_gemm_deep"))
        assert (y[[0, -1], -4:] == 3).all() and not y[[0, -1], :-4].any()
        del y

        weight = corner(47_000, 47_000, 47_000 * 50)
        x = torch.zeros(1, 47_000, dtype=torch.bfloat16)
        x[0, -1] = 3
        for backend in ("numba_bitmask_gemv", "numba_lists_gemv_128", "torch_csr"):
            assert (sk.linear(x, sk.prepare(weight, backend=backend)) == 3).all(), backend
        try:
            sk.prepare(corner(1, 2**31 + 4, 1), backend="numba")
        except sk.UnsupportedError as error:
            assert "32-bit" in str(error)
        else:
            raise AssertionError("a column past 2^31 was accepted")
    """)
