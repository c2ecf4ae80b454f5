"""int8 erases neither a small change to a rounded weight nor a small column."""

import copy
import pickle
import warnings

import pytest
import torch
from safetensors.torch import save_file
from torch import nn

import sparsekit as sk
from sparsekit.cli.main import main
from sparsekit.weights.formats.quantized import unless_erasing
from sparsekit.weights.matrix import as_matrix

from ...helpers import converted_names, pruned_like, reasons, rounded

UNITS = torch.tensor([5e4, 10, 1, 0.1] * 4)


def erasure(matrix):
    return unless_erasing(matrix, "int8")[1]


def stock(dtype=torch.float32):
    model = nn.Sequential(nn.Linear(256, 128, bias=False)).requires_grad_(False)
    nn.init.normal_(model[0].weight)
    return model.to(dtype)


def add(weight, change):
    weight.data += change


def saved_and_loaded(model, folder):
    sk.save(model, folder / "a.safetensors")
    return sk.load(stock(model[0].weight.dtype), folder / "a.safetensors")


WRITES = {
    "+=": add,
    "assigned": lambda weight, change: setattr(weight, "data", weight.data + change),
    "held": lambda weight, change: weight.data.add_(change),
}
NEXT_STEPS = {
    "call": lambda model, _: model,
    "copy": lambda model, _: copy.deepcopy(model),
    "pickle": lambda model, _: pickle.loads(pickle.dumps(model)),
    "convert": lambda model, _: sk.convert(model, rows=3),
    "freeze": lambda model, _: sk.freeze(model),
    "restore": lambda model, _: sk.convert(sk.restore(model), quantize="int8"),
    "save": saved_and_loaded,
}


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
@pytest.mark.parametrize(
    ("write", "step"),
    [*((each, "call") for each in WRITES), *(("+=", each) for each in NEXT_STEPS)],
)
def test_a_small_write_keeps_its_effect(write, step, dtype, tmp_path):
    model, identity = sk.convert(stock(dtype), quantize="int8"), torch.eye(256, dtype=dtype)
    change = (0.003 * torch.randn(128, 256)).to(dtype)  # about an eighth of a step
    expected = model[0].weight.clone() + change
    held = WRITES[write](model[0].weight, change)
    with warnings.catch_warnings(record=True, action="always") as caught:
        model = NEXT_STEPS[step](model, tmp_path)
        assert torch.equal(model(identity).T, expected)
    assert step == "save" or any("merged LoRA" in str(each.message) for each in caught)
    del held
    with warnings.catch_warnings(action="ignore"):
        assert torch.equal(sk.convert(model, rows=5)(identity).T, expected)
    assert "int8" not in repr(model)


@pytest.mark.parametrize(
    "write",
    [
        lambda weight, original: weight.copy_(original),
        lambda weight, _: weight.add_(0.1 * torch.randn(weight.shape)),
        lambda weight, _: weight.mul_(0.3),
        lambda weight, _: weight.copy_(weight.bfloat16()),
        lambda weight, _: weight[3].normal_(),
    ],
    ids=["the original", "large", "scaled", "narrowed", "a row"],
)
def test_other_writes_are_rounded(write):
    original = (model := stock())[0].weight.clone()
    write(sk.convert(model, quantize="int8")[0].weight.data, original)
    assert "int8" in model[0].plan(1).backend


@pytest.mark.parametrize(
    ("rows", "size"), [(slice(1, None, 2), 0.1), ([3], 0.1), (slice(None), 0.25)]
)
def test_a_change_is_found_in_any_rows_and_up_to_a_quarter_of_a_step(rows, size):
    weight = rounded(torch.randn(128, 512))
    assert erasure(as_matrix(weight)) is None
    weight[rows] += size * weight[rows].abs().amax(1, True) / 127 * torch.randn_like(weight[rows])
    assert "merged LoRA" in erasure(as_matrix(weight))


def in_raw_units(n_out=64):
    model = nn.Sequential(nn.Linear(16, n_out), nn.Linear(64, 8))
    model[0].weight.data /= UNITS
    return model


@pytest.mark.parametrize("n_out", [1, 64, 1000])
@pytest.mark.parametrize("change", [sk.convert, sk.freeze])
def test_a_layer_with_tiny_columns_is_left_with_the_reason(change, n_out):
    model = in_raw_units(n_out)
    before = model[0].weight.clone()
    with pytest.warns(
        sk.SparsekitWarning, match="1 of the layers stay in floats. For '0'.*columns"
    ):
        change(model, quantize="int8")
    assert converted_names(model) == ["1"] and torch.equal(model[0].weight, before)
    assert "erase some of its columns" in reasons(model)["0"]


def test_every_other_way_to_int8_keeps_them_too(tmp_path, capsys):
    layer, x = in_raw_units()[0], torch.randn(9, 16) * UNITS
    for weight in (layer.weight, layer.weight.detach().to_sparse()):
        with pytest.warns(sk.SparsekitWarning, match="runs in floats"):
            packed = sk.prepare(weight, quantize="int8")
        torch.testing.assert_close(sk.linear(x, packed, layer.bias), layer(x))
    with pytest.warns(sk.SparsekitWarning, match="runs in floats"):
        torch.testing.assert_close(sk.SparseLinear.from_linear(layer, quantize="int8")(x), layer(x))
    source, target = str(tmp_path / "a.safetensors"), str(tmp_path / "b.safetensors")
    save_file(state := in_raw_units().state_dict(), source)
    for subject in (layer, source):
        assert "erase some" in " ".join(str(sk.explain(subject, quantize="int8")).split())
    assert main(["compress", source, target, "--quantize", "int8"]) == 0
    assert "Left in floats: '0.weight'" in capsys.readouterr().out
    found = dict(sk.read_weights(target))
    assert torch.equal(found["0.weight"], state["0.weight"])
    assert torch.equal(found["1.weight"], rounded(state["1.weight"]))


@pytest.mark.parametrize("shape", [(1, 768), (2, 4096), (64, 64), (700, 300)], ids=str)
@pytest.mark.parametrize("sparsity", [0, 0.5, 0.99])
def test_weights_that_are_tiny_by_chance_are_no_reason(shape, sparsity):
    for seed in range(20):
        weight = pruned_like(torch.empty(shape), sparsity, seed) * torch.rand(shape)
        assert erasure(as_matrix(weight)) is None
    assert erasure(as_matrix(torch.tensor([1, 0.04, -0.04]).repeat(64, 100))) is None


@pytest.mark.parametrize("change", [sk.convert, sk.freeze])
@pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::FutureWarning")
def test_an_adapter_s_own_head_loads_in_floats_and_can_train(change, tmp_path):
    peft = pytest.importorskip("peft")
    base, x = nn.Sequential(nn.Linear(32, 32), nn.Tanh(), nn.Linear(32, 4)), torch.randn(8, 32)
    config = peft.LoraConfig(target_modules=["0"], modules_to_save=["2"], init_lora_weights=False)
    tuned = peft.get_peft_model(copy.deepcopy(base), config)
    head = nn.init.normal_(tuned.base_model.model[2].modules_to_save["default"].weight)
    tuned.save_pretrained(tmp_path)
    for is_trainable in (False, True):
        ours = change(copy.deepcopy(base), quantize="int8")
        served = peft.PeftModel.from_pretrained(ours, tmp_path, is_trainable=is_trainable)
        own = served.base_model.model[2].modules_to_save["default"].weight
        assert torch.equal(own, head) and own.requires_grad == is_trainable
        assert (served(x) - tuned(x)).norm() < 0.03 * tuned(x).norm()
    served(x).sum().backward()
    assert own.grad.any()
