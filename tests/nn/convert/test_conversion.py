import copy
import gc
import io
import sys
import warnings
import weakref

import pytest
import torch
from torch import nn
from torch.ao.pruning import WeightNormSparsifier
from torch.nn.utils import prune

import sparsekit as sk
from sparsekit.errors import SparsekitWarning
from sparsekit.host import pages
from sparsekit.kernels.cpu.jit import compiler
from sparsekit.weights.synthetic import pruned

from ...helpers import assert_sparse, converted_names, mlp, pruned_linear, reasons, run_python

X = torch.linspace(-1, 1, 3 * 256).view(3, 256)


def test_a_converted_model_answers_alike_is_smaller_and_comes_back_equal():
    model = mlp()
    model[2].eval(), model[4].weight.requires_grad_(False)
    before, rng = copy.deepcopy(model), torch.get_rng_state()
    assert sk.convert(model) is model
    assert_sparse(model, 3)
    assert sum(model[i].nbytes for i in (0, 2, 4)) < 0.5 * 3 * 256 * 256 * 4
    torch.testing.assert_close(model(X), before(X))
    for _ in range(2):
        assert [m.training for m in model] == [m.training for m in before]
        assert [p.requires_grad for p in model.parameters()] == [True] * 4 + [False, True]
        assert list(model.state_dict()) == list(before.state_dict())
        torch.testing.assert_close(model.state_dict(), before.state_dict(), rtol=0, atol=0)
        assert sk.restore(model) is model
    assert {type(p) for p in model.parameters()} == {nn.Parameter}
    assert [vars(m).keys() for m in model] == [vars(m).keys() for m in before]
    assert repr(model) == repr(before)
    assert torch.equal(rng, torch.get_rng_state())


def test_a_bare_layer_comes_back_replaced():
    linear = pruned_linear(256, 256, sparsity=0.95)
    layer = sk.convert(linear)
    assert (type(linear), type(layer), type(sk.restore(layer))) == (
        nn.Linear,
        sk.SparseLinear,
        nn.Linear,
    )
    torch.testing.assert_close(layer(X), linear(X))


@pytest.mark.parametrize(
    ("globs", "expected"),
    [
        ({"include": "b.*"}, ["b.0", "b.2", "b.4"]),
        ({"include": ["a", "*.4"], "exclude": "a.2"}, ["a.0", "a.4", "b.4"]),
        ({"exclude": ("b", "*.0")}, ["a.2", "a.4"]),
    ],
)
def test_globs_choose_layers_and_the_report_remembers_them(globs, expected):
    model = nn.ModuleDict({"a": mlp(), "b": mlp()})
    planned = reasons(model, **globs)
    assert converted_names(sk.convert(model, **globs)) == expected
    assert reasons(model) == planned
    assert len(planned) == 6 - len(expected)
    assert all("clude`" in reason for reason in planned.values())


def test_a_glob_that_matches_nothing_and_a_conversion_of_nothing_warn():
    with pytest.warns(SparsekitWarning, match="'fc' matches no linear layer"):
        sk.convert(mlp(), exclude="fc")
    with pytest.warns(SparsekitWarning, match="no layer was converted: the model has no linear"):
        sk.convert(nn.Tanh())
    model = nn.Sequential(tiny := nn.Linear(4, 4))
    with pytest.warns(SparsekitWarning, match="left 1 because it would gain neither"):
        sk.convert(model, rows=1)
    assert (model[0], type(tiny)) == (tiny, nn.Linear)
    assert "neither" in reasons(model)["0"]


def test_one_warning_covers_all_the_layers_over_budget():
    with pytest.warns(SparsekitWarning, match="for 3 of the layers") as caught:
        assert_sparse(sk.convert(mlp(), memory_budget=0.001), 3)
    assert len(caught) == 1


@pytest.mark.parametrize(
    "call",
    [
        lambda model: sk.convert(model.state_dict()),
        lambda model: sk.convert(model, include=[3]),
        lambda model: sk.convert(model, rows=0),
        lambda model: sk.convert(model, keep_pattern="yes"),
        lambda model: sk.restore(None),
        lambda model: sk.warm_up("model"),
        lambda model: sk.warm_up(sk.SparseLinear(2, 2, device="meta")),
        lambda model: sk.explain(model[0], include="*"),
    ],
)
def test_bad_arguments_change_nothing(call):
    model = mlp()
    with pytest.raises(sk.SparsekitError):
        call(model)
    assert converted_names(model) == []


def by_hook(model):
    for layer in model[::2]:
        prune.l1_unstructured(prune.random_unstructured(layer, "weight", 0.5), "weight", 0.9)
    prune.l1_unstructured(model[0], "bias", 0.5)
    model[2].weight_orig.data *= 2  # `weight` is now out of date


def by_sparsifier(model):
    sparsifier = WeightNormSparsifier(0.95, (1, 1), 1)
    sparsifier.prepare(model, [{"tensor_fqn": f"{i}.weight"} for i in (0, 2, 4)])
    sparsifier.step()


@pytest.mark.parametrize("mask", [by_hook, by_sparsifier])
@pytest.mark.parametrize("converted_first", [False, True])
def test_live_masks_are_folded_in(mask, converted_first):
    model = mlp(0.0)
    keys = list(model.state_dict())
    mask(sk.convert(model, backend="numba") if converted_first else model)
    expected = model(X)
    if mask is by_hook:
        model[2].weight = model[2].weight * 0
    assert_sparse(sk.convert(model), 3)
    assert list(model.state_dict()) == keys
    assert [name for name, _ in model.named_parameters()] == keys
    torch.testing.assert_close(copy.deepcopy(model)(X), expected)
    assert all(parameter.requires_grad for parameter in model.parameters())


@pytest.mark.parametrize("mask", [by_hook, by_sparsifier])
def test_restore_keeps_masks_that_were_added_since(mask):
    mask(model := sk.convert(mlp(0.0), backend="numba"))
    expected = model(X)
    assert converted_names(sk.restore(model)) == []
    assert {type(parameter) for parameter in model.parameters()} == {nn.Parameter}
    torch.testing.assert_close(model(X), expected)


class Marked(nn.Linear):
    def mark(self):
        return "marked"


def test_a_subclass_keeps_its_class_through_pickling_and_restoring():
    model = mlp()
    model[2].__class__ = Marked
    expected = model(X)
    torch.save(sk.convert(model), buffer := io.BytesIO())
    for twin in (
        copy.deepcopy(model),
        torch.load(io.BytesIO(buffer.getvalue()), weights_only=False),
    ):
        assert_sparse(twin, 3)
        assert twin[2].mark() == "marked"
        torch.testing.assert_close(twin(X), expected)
        assert type(sk.restore(twin)[2]) is Marked


def test_shared_modules_and_tied_weights_stay_so():
    model = mlp()
    model[2].weight, model[4] = model[0].weight, model[0]
    expected = model(X)
    for step in (sk.convert, copy.deepcopy, sk.restore):
        model = step(model)
        assert model[4] is model[0]
        assert model[2].weight is model[0].weight
        assert len(converted_names(model)) == (0 if step is sk.restore else 2)
        torch.testing.assert_close(model(X), expected)


def test_a_models_other_references_to_a_layer_follow(tmp_path):
    sk.save(saved := mlp(), tmp_path / "model.safetensors")
    listed = list(model := mlp())
    sk.load(model, tmp_path / "model.safetensors")
    assert_sparse(nn.Sequential(*listed), 3)
    torch.testing.assert_close(nn.Sequential(*listed)(X), saved(X))


def test_a_bare_layer_keeps_its_hooks_and_their_handles():
    linear, calls = prune.identity(pruned_linear(256, 256, sparsity=0.95), "weight"), []
    handle = linear.register_forward_pre_hook(lambda module, x: calls.append(module))
    linear.register_load_state_dict_pre_hook(lambda module, *_: calls.append(module))
    layer = sk.convert(linear)
    layer(X), handle.remove(), layer(X), layer.load_state_dict(layer.state_dict())
    assert calls == [layer, layer]
    torch.testing.assert_close(linear(X), layer(X))


def test_keep_pattern_leaves_a_new_adapter_free_to_train():
    nn.init.zeros_((model := mlp())[2].weight)
    assert converted_names(sk.convert(model, keep_pattern=True)) == ["0", "4"]


def test_hooks_attributes_and_gradients_are_kept_and_handles_still_work():
    model, calls = mlp(), []
    layer = prune.identity(model[2], "weight")
    handles = [
        layer.register_forward_pre_hook(lambda m, x: calls.append("before")),
        layer.register_forward_hook(lambda m, x, y: calls.append(type(m).__name__)),
        layer.register_full_backward_hook(lambda *_: calls.append("backward")),
    ]
    layer.register_load_state_dict_pre_hook(lambda m, *_: calls.append(m is model[2]))
    model[0].weight.register_hook(lambda grad: calls.append("gradient"))
    model[0].weight.note, model[0].weight.grad, layer.note = 1, torch.ones(256, 256), 2
    del layer
    sk.convert(model)
    assert (model[0].weight.note, model[2].note, model[0].weight.grad.sum()) == (1, 2, 256**2)
    model(X).sum().backward()
    assert calls == ["before", "SparseLinear", "backward", "gradient"]
    for handle in handles:
        handle.remove()
    model(X), model.load_state_dict(model.state_dict())
    assert calls[4:] == [True]


def test_converting_again_repacks_what_fell_back_and_touches_nothing_else():
    model = sk.convert(mlp(), backend="numba_bitmask_gemm")
    layers, kept = list(model), model[4].weight.backing.planned
    model[0].weight = nn.Parameter(pruned((256, 256), 0.9))
    model[2].weight.data = torch.from_numpy(pruned((256, 256), 0.9).numpy())
    assert [model[i].plan(1).backend for i in (0, 2)] == ["dense"] * 2
    assert "plain tensor" in reasons(model)["0"]
    assert "Some converted layers run dense for now" in str(sk.explain(model))
    expected = model(X)
    assert list(sk.convert(model)) == layers
    assert {model[i].plan(1).backend for i in (0, 2, 4)} == {"numba_bitmask_gemm"}
    assert model[4].weight.backing.planned is kept
    torch.testing.assert_close(model(X), expected)


@pytest.mark.parametrize("options", [{}, {"backend": "torch_csr"}])
def test_converting_again_keeps_the_parameters_and_their_aliases(options):
    model = sk.convert(mlp())
    parameters, alias = list(model.parameters()), model[4].weight.data
    sk.convert(model, **options)
    alias.zero_()
    del alias
    assert all(a is b for a, b in zip(parameters, model.parameters(), strict=True))
    assert torch.equal(model(X)[0], model[4].bias)
    assert all((layer.plan(1).backend == "torch_csr") == bool(options) for layer in model[::2])


def test_a_failure_names_the_layer_and_leaves_a_working_model():
    model = mlp(0.5)
    model[0].weight.data = pruned((256, 256), 0.5, "2:4")
    expected = model(X)
    with pytest.raises(sk.UnsupportedError, match=r"^2: .*2:4") as caught:
        sk.convert(model, backend="numba_2_4_gemv")
    assert list(caught.value.reasons) == ["numba_2_4_gemv"]
    assert converted_names(model) == ["0"]
    assert "1 converted" in str(sk.explain(model))
    torch.testing.assert_close(model(X), expected)


def test_each_dense_weight_is_freed_before_the_next_is_packed(monkeypatch):
    model, alive = mlp(), []
    weights = [weakref.ref(layer.weight) for layer in model[::2]]
    count = lambda: alive.append(sum(weight() is not None for weight in weights))  # noqa: E731
    monkeypatch.setattr("sparsekit.host.pages.release_freed_memory", count)
    gc.disable()
    try:
        sk.convert(model)
    finally:
        gc.enable()
    assert alive == [2, 1, 0]


@pytest.mark.slow
def test_nbytes_is_the_memory_that_the_process_really_holds():
    run_python("""
        import re, sys, torch, sparsekit as sk
        from sparsekit.host import pages
        from sparsekit.weights import synthetic
        if sys.platform != "linux":
            sys.exit()
        def memory(field):
            return int(re.search(field + r":\\s*(\\d+)", open("/proc/self/status").read())[1]) << 10
        def model(count):
            layers = [torch.nn.Linear(2048, 1024, bias=False) for _ in range(count)]
            for layer in layers:
                layer.weight.data.copy_(weight)
            return torch.nn.Sequential(*layers)
        weight = synthetic.pruned((1024, 2048), 0.5)
        sk.convert(model(1), memory_budget=0.6)
        pages.release_freed_memory()
        empty, stock = memory("VmRSS"), model(24)
        open("/proc/self/clear_refs", "w").write("5")  # the peak starts again from here
        full = memory("VmRSS")
        held = sum(layer.nbytes for layer in sk.convert(stock, memory_budget=0.6))
        assert memory("VmHWM") - full <= 4 * weight.nbytes
        assert held <= 0.6 * 24 * weight.nbytes
        assert abs((memory("VmRSS") - empty) / held - 1) < 0.1
    """)


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux keeps such pages resident")
def test_the_pages_of_a_mapped_checkpoint_are_given_back(tmp_path, monkeypatch):
    torch.save(mlp().state_dict(), tmp_path / "model.pt")
    model, released, release = mlp(), [], pages.release_mapped_pages
    model.load_state_dict(state := torch.load(tmp_path / "model.pt", mmap=True), assign=True)
    state["0.weight"][100] = 7  # such a change exists only in memory, and must survive
    monkeypatch.setattr(
        pages, "release_mapped_pages", lambda *span: (released.append(span), release(*span))
    )
    assert_sparse(sk.convert(model), 3)
    assert released == [(state[f"{i}.weight"].data_ptr(), 4 << 16) for i in (0, 2, 4)]
    assert torch.equal(model[0].weight, state["0.weight"])


@pytest.mark.parametrize("change", [sk.convert, sk.restore])
def test_an_optimiser_from_before_warns_and_one_from_after_trains(change):
    model = mlp() if change is sk.convert else sk.convert(mlp())
    early = torch.optim.SGD(model.parameters(), 0.1)
    late = torch.optim.SGD(change(model.requires_grad_(False)).requires_grad_().parameters(), 0.1)
    before = model[0].weight.clone()
    model(X).sum().backward()
    with pytest.warns(SparsekitWarning, match="make it again"):
        early.step()
    assert torch.equal(model[0].weight, before)
    late.step()
    assert not torch.equal(model[0].weight, before)


def test_keep_pattern_reaches_even_a_layer_that_gains_nothing():
    model = nn.Sequential(nn.Linear(4, 4))
    model[0].weight.data[0, 0] = 0
    sk.convert(model, rows=1, keep_pattern=True)(torch.ones(4)).sum().backward()
    assert model[0].weight.grad.sum() == 15


def test_after_warming_up_no_call_packs_or_loads_a_kernel(monkeypatch):
    model, packed = sk.convert(mlp()), sk.prepare(pruned((256, 256), 0.5, "2:4"), backend="numba")
    model.load_state_dict(mlp().state_dict())
    monkeypatch.setattr(compiler, "_loaded", {})
    sk.warm_up(model), sk.warm_up(packed)
    loaded = set(compiler._loaded)
    assert all(layer.weight.backing.planned for layer in model[::2])
    for rows in (1, 3, 17, 129, 2000):
        sk.linear(model(torch.ones(rows, 256)), packed)
    assert set(compiler._loaded) == loaded


@pytest.mark.parametrize("first", ["*", "layers.1.*"])
@pytest.mark.parametrize("mode", [torch.no_grad, torch.enable_grad])
def test_transformer_encoder_with_a_padding_mask(first, mode):
    layer = nn.TransformerEncoderLayer(32, 4, 64, batch_first=True)
    for linear in (layer.linear1, layer.linear2, layer.self_attn.out_proj):
        prune.remove(prune.l1_unstructured(linear, "weight", 0.8), "weight")
    model, x = nn.TransformerEncoder(layer, 2).eval(), torch.randn(2, 5, 32)
    padded = torch.arange(5) >= torch.tensor([[5], [3]])
    with mode(), warnings.catch_warnings():
        warnings.filterwarnings("ignore", ".*nested tensors")
        expected = model(x, src_key_padding_mask=padded)
        sk.convert(model, include=first, backend="numba")
        found = model(x, src_key_padding_mask=padded)
    torch.testing.assert_close(found, expected)
    assert_sparse(model, 4 if first == "*" else 2)
    assert "MultiheadAttention" in reasons(model)["layers.1.self_attn.out_proj"]
    assert sk.restore(model).use_nested_tensor and not model.layers[-1]._forward_hooks
