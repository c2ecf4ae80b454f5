"""What each of two ranks checks of tensor parallelism. `test_distributed.py` starts them."""

import itertools
import sys
import warnings
from contextlib import nullcontext
from functools import partial
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor, Partial, Replicate, Shard, distribute_tensor
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module
from torch.testing import assert_close

import sparsekit as sk
from sparsekit.host import torch_private
from sparsekit.ops import routes

from ..helpers import assert_sparse, pruned_linear, reasons

X = torch.linspace(-1, 1, 2 * 3 * 32).view(2, 3, 32)


def block():
    torch.manual_seed(0)
    return nn.Sequential(pruned_linear(32, 48), nn.Tanh(), pruned_linear(48, 30))


def sharded(model, mesh):
    return parallelize_module(model, mesh, {"0": ColwiseParallel(), "2": RowwiseParallel()})


def backends_in(call):
    """What a profiler would be told. torch's own can crash if it stops amid a collective."""
    with (
        mock.patch.object(routes, "is_instrumented", return_value=True),
        mock.patch.object(torch_private, "is_profiling", return_value=True),
        mock.patch.object(torch.profiler, "record_function", wraps=nullcontext) as record,
    ):
        call()
    names = [each.args[0] for each in record.call_args_list]
    return [name[:16] for name in names if name.startswith("sparsekit::")]


def whole(state):
    return {name: tensor.full_tensor() for name, tensor in state.items()}


def check_products(mesh):
    stock, ours = block(), sk.convert(sharded(block(), mesh), backend="numba", example=X)
    shapes = [each["shape"] for each in sk.explain(ours).to_dict()["layers"]]
    assert shapes == [[24, 32], [30, 24]]
    for mode in (torch.no_grad, torch.enable_grad):
        with mode():
            assert_close(ours(X), stock(X))
            assert backends_in(lambda: ours(X)) == ["sparsekit::numba"] * 2
    assert_close(whole(ours.state_dict()), stock.state_dict())
    assert sk.explain(ours, example=X).to_dict()["whole_model"]["basis"] == "predicted"
    sk.convert(ours, quantize="int8")
    assert not ours[0].weight.requires_grad
    assert_close(ours(X), stock(X), atol=0.1, rtol=0.1)
    assert [type(each) for each in sk.restore(ours)] == [type(each) for each in stock]
    assert (type(ours[0].weight.to_local().data), ours[0].weight.requires_grad) == (
        torch.Tensor,
        True,
    )


def check_training(mesh):
    stock, ours, grads = block(), sharded(block(), mesh), []
    optimisers = [torch.optim.SGD(model.parameters(), 0.1) for model in (stock, ours)]
    sk.convert(ours, backend="numba")
    for model, optimiser in zip((stock, ours), optimisers, strict=True):
        x = X.clone().requires_grad_()
        for _ in range(2):
            optimiser.zero_grad()
            model(x).square().mean().backward()
            optimiser.step()
        grads.append(x.grad)
    assert_close(*grads)
    assert_sparse(ours, 2)
    assert_close(whole(ours.state_dict()), stock.state_dict())


def check_every_placement(mesh):
    """Each rank gets the part of y that it would from torch, and the gradients add up alike."""
    for of_weight, shape in itertools.product(
        [Replicate(), Shard(0), Shard(1)], [(6, 32), X.shape]
    ):
        for of_x in [Replicate(), Partial(), Shard(0), Shard(len(shape) - 1)]:
            results = []
            for change in (lambda model: model, partial(sk.convert, backend="numba")):
                model = block()[:1]
                of_bias = Replicate() if of_weight == Shard(1) else of_weight
                for name, placement in [("weight", of_weight), ("bias", of_bias)]:
                    divided = distribute_tensor(getattr(model[0], name).data, mesh, [placement])
                    setattr(model[0], name, nn.Parameter(divided))
                x = X.view(shape) + (dist.get_rank() if of_x == Partial() else 0)
                if of_x == Partial():
                    x = DTensor.from_local(x, mesh, [of_x])
                else:
                    x = distribute_tensor(x, mesh, [of_x])
                y = change(model)(x.requires_grad_())
                y.full_tensor().square().sum().backward()
                grads = [each.grad.full_tensor() for each in (x, *model.parameters())]
                results.append((y.placements, y.to_local(), grads))
            assert results[0][0] == results[1][0], (of_weight, of_x, results[0][0], results[1][0])
            assert_close(results[0][1:], results[1][1:], atol=1e-4, rtol=1e-4)
            if (of_weight, of_x) == (Replicate(), Shard(0)):
                assert len(backends_in(partial(model, x))) == 1


def check_the_other_order(mesh):
    stock, ours = block(), sharded(sk.convert(block(), backend="numba"), mesh)
    with pytest.warns(sk.SparsekitWarning, match="runs dense: its weight was sharded"):
        assert_close(ours(X), stock(X))
    assert backends_in(lambda: ours(X)) == []
    assert len(backends_in(lambda: sk.convert(ours)(X))) == 2


def check_fsdp(mesh):
    stock, ours = block(), fully_shard(sk.convert(block(), backend="numba"), mesh=mesh)
    with pytest.warns(sk.SparsekitWarning, match="runs dense: FSDP"):
        assert_close(ours(X), stock(X))
    assert all("FSDP" in reason for reason in reasons(ours).values())
    with pytest.warns(sk.SparsekitWarning, match="no layer was converted: left 2 because FSDP"):
        sk.convert(fully_shard(block(), mesh=mesh), backend="numba")


def check_transformers():
    import transformers

    from .layers.test_transformers import IDS, twins

    torch.manual_seed(0)
    stock = twins("llama")[0]
    stock.save_pretrained("model")
    dist.barrier()
    config = transformers.distributed.DistributedConfig(tp_plan="auto")
    ours = transformers.AutoModelForCausalLM.from_pretrained("model", distributed_config=config)
    sk.convert(ours, backend="numba")
    assert ours.model.layers[0].mlp.up_proj.weight.to_local().shape == (24, 32)
    for mode in (torch.no_grad, torch.enable_grad):
        with mode():
            assert_close(ours(IDS).logits, stock(IDS).logits)
            assert backends_in(lambda: ours(IDS)) == ["sparsekit::numba"] * 15
    assert_close(sk.restore(ours)(IDS).logits, stock(IDS).logits)


if __name__ == "__main__":
    warnings.simplefilter("error", sk.SparsekitWarning)
    warnings.filterwarnings("ignore", "a write has left a layer dense")
    dist.init_process_group("gloo")
    if sys.argv[1] == "transformers":
        check_transformers()
    else:
        for check in (
            check_products,
            check_training,
            check_every_placement,
            check_the_other_order,
            check_fsdp,
        ):
            check(init_device_mesh("cpu", (2,)))
    print("passed")
    dist.destroy_process_group()
