"""No kernel is handed memory that is not there. A failure would crash, so each runs apart."""

import pytest

from ..helpers import run_python

pytestmark = pytest.mark.slow

SETUP = """
        import pytest, torch, sparsekit as sk
        from torch.nn.utils import prune
        stock = torch.nn.Linear(64, 64).requires_grad_(False)
        stock.weight[torch.rand(64, 64) < 0.9] = 0
        def cut(tensor, keep):
            tensor.untyped_storage().resize_(keep)
            return tensor
        def refused(attempt):
            with pytest.raises(sk.SparsekitError, match="freed or resized"):
                attempt()
"""


def test_inputs():
    run_python(
        SETUP
        + """
        zeros = torch._efficientzerotensor
        for backend in ("numba_bitmask_gemm", "numba_lists_gemv_64",
                        "dense", "dense_packed", "torch_csr"):
            layer = sk.SparseLinear.from_linear(stock, backend=backend)
            packed = sk.prepare(stock.weight, backend=backend)
            for warm in (False, True):  # the second time, operands like these have a short route
                for keep in (0, 1000):
                    refused(lambda: layer(cut(torch.ones(4, 64), keep)))
                    refused(lambda: layer(cut(torch.ones(4, 64), keep).requires_grad_()))
                    refused(lambda: sk.linear(cut(torch.ones(4, 64), keep), packed))
                refused(lambda: layer(cut(torch.ones(8, 64)[4:], 1024)))
                refused(lambda: sk.linear(torch.ones(4, 64), packed, cut(torch.ones(64), 8)))
                assert torch.equal(layer(zeros(4, 64)), stock(torch.zeros(4, 64)))
                assert not sk.linear(torch.zeros(4, 64), packed, zeros(64)).any()
                layer(torch.ones(4, 64)), sk.linear(torch.ones(4, 64), packed)
                sk.linear(torch.ones(4, 64), packed, stock.bias)
        compiled = torch.compile(layer, backend="aot_eager")
        compiled(torch.ones(4, 64))
        with pytest.raises(RuntimeError):
            compiled(cut(torch.ones(4, 64), 0))
        """
    )


def test_weights(tmp_path):
    run_python(
        SETUP
        + f"""
        assert sk.analyze(torch._efficientzerotensor(8, 8)).nnz == 0
        for keep in (0, 1000):
            freed = cut(stock.weight.clone(), keep)
            for use in (sk.prepare, sk.analyze, sk.explain, lambda w: sk.linear(torch.ones(64), w)):
                refused(lambda: use(freed))
            model = torch.nn.Sequential(torch.nn.Linear(64, 64))
            cut(model[0].weight, keep)
            refused(lambda: sk.convert(model))
            masked = prune.identity(torch.nn.Linear(64, 64), "weight")
            cut(masked.weight_orig, keep)
            refused(lambda: sk.convert(masked))
            sk.save(stock, path := {str(tmp_path / "stock.safetensors")!r})
            cut((target := torch.nn.Linear(64, 64)).bias, 0)
            refused(lambda: sk.load(target, path))
            refused(lambda: sk.SparseLinear.from_linear(model[0]))
            refused(lambda: sk.save(model, {str(tmp_path / "model.safetensors")!r}))

        # Freed and filled again, as sharded training does.
        layer, x = sk.SparseLinear.from_linear(stock, backend="numba_bitmask_gemm"), torch.ones(64)
        layer.weight.untyped_storage().resize_(0)
        for use in (lambda m: m(x), lambda m: sk.prepare(m.weight), sk.SparseLinear.from_linear):
            refused(lambda: use(layer))
        layer.weight.untyped_storage().resize_(stock.weight.nbytes)
        layer.weight.copy_(stock.weight)
        torch.testing.assert_close(layer(x), stock(x))
        assert layer.plan(1).backend == "numba_bitmask_gemm"
        layer.weight.untyped_storage().fill_(0)
        assert torch.equal(layer(x), stock.bias)
        layer.weight.untyped_storage().share_memory_()
        assert layer.weight.is_shared()
        """
    )


def test_operands_with_no_strides_after_ordinary_ones_of_their_shape():
    run_python(
        SETUP
        + """
        import contextlib
        packed, x = sk.prepare(stock.weight, backend="numba_bitmask_gemm"), torch.ones(4, 64)
        nested = lambda tensor: torch.nested.nested_tensor([tensor])
        for odd in (nested, torch.Tensor.to_sparse, torch.Tensor.to_sparse_csr):
            for bias in (None, stock.bias):
                expected = sk.linear(x, packed, bias)
                sk.linear(x, packed, bias)
                with contextlib.suppress(RuntimeError):  # torch may have no such product
                    sk.linear(x, packed, odd(x))
                y = sk.linear(odd(x), packed, bias)
                torch.testing.assert_close(y[0] if y.is_nested else y, expected)
        """
    )
