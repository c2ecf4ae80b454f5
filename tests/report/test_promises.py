"""A report's gains are ranges, and its first code does what its first sentence advises."""

import copy
import json
import re

import pytest
import torch
from safetensors.torch import save_file
from torch import nn

import sparsekit as sk
from sparsekit.cli.main import main

from ..helpers import pruned_linear


def model_with(sparsity):
    return nn.Sequential(*(pruned_linear(1024, 1024, sparsity=sparsity) for _ in range(2)))


def code_in(report):
    return re.findall(r"^(?:To \w+|For int8|Without):\s+(.*)$", str(report), re.MULTILINE)


def test_the_first_sentence_and_the_table_give_the_range_in_the_data():
    report = sk.explain(model_with(0.9), rows=128)
    (total,) = report.to_dict()["totals"]
    assert total["least_speedup"] < total["speedup"] < total["most_speedup"]
    assert str(report).count(f"{total['least_speedup']:.1f}x to {total['most_speedup']:.1f}x") == 2


def test_the_range_is_wider_where_a_product_waits_on_memory():
    def doubts(**options):
        totals = sk.explain(model_with(0.9), rows=[1, 128], **options).to_dict()["totals"]
        return [each["speedup"] / each["least_speedup"] for each in totals]

    assert doubts() == pytest.approx([2, 1.6])
    assert doubts(quantize="int8") == pytest.approx([2, 2])


def test_layers_that_stay_dense_have_no_range_and_no_code():
    report = sk.explain(model_with(0.9), rows=128, backend="dense")
    (total,) = report.to_dict()["totals"]
    assert total["least_speedup"] == total["most_speedup"] == 1
    assert str(report).startswith("Leave this model as it is")
    assert not any("backend='dense')" in code for code in code_in(report))


def test_advice_to_try_int8_comes_with_its_code_first():
    model = nn.Sequential(nn.Linear(1024, 1024), nn.Linear(1024, 1024))
    report, names = sk.explain(model), {"sparsekit": sk, "model": model}
    assert "so try int8" in str(report)
    exec(code_in(report)[0], names)
    assert all("int8" in layer.plan(1).backend for layer in names["model"])


def test_the_code_for_a_supposition_makes_it_true(tmp_path, capsys):
    model, path = model_with(0.0).double(), tmp_path / "model.safetensors"
    save_file(model.state_dict(), path)
    main(["explain", str(path), "--if-sparsity", "0.9", "--dtype", "float32"])
    report = capsys.readouterr().out
    assert report.startswith("Prune this model to 90% zeros and convert it")
    names = {"sparsekit": sk, "torch": torch, "model": model}
    names["batches"] = [torch.randn(2048, 1024, dtype=torch.float64)]
    exec("\n".join(code_in(report)[:2]), names)
    layer = names["model"][0]  # `prune` leaves the last, as the docs say
    assert layer.weight.dtype is torch.float32 and "numba" in layer.plan(128).backend
    assert sk.analyze(layer.weight).sparsity == pytest.approx(0.9, abs=0.01)


def llama(folder):
    transformers = pytest.importorskip("transformers")
    sizes = {"hidden_size": 64, "intermediate_size": 128, "num_attention_heads": 4}
    config = transformers.LlamaConfig(vocab_size=96, num_hidden_layers=1, **sizes)
    (model := transformers.LlamaForCausalLM(config)).save_pretrained(folder)
    return model


def sequence(folder):
    model = nn.Sequential(*(nn.Linear(64, 64) for _ in range(11)))
    save_file(model.state_dict(), folder / "model.safetensors")
    return model


def classifier(folder):
    model = nn.ModuleDict({name: nn.Linear(64, 64) for name in ("hidden", "classifier")})
    save_file(model.state_dict(), folder / "model.safetensors")
    return model


@pytest.mark.parametrize("saved", [llama, sequence, classifier])
def test_a_supposition_spares_the_layers_that_prune_does(tmp_path, capsys, saved):
    model = sk.prune(saved(tmp_path), 0.9, method="magnitude")
    main(["explain", str(tmp_path), "--if-sparsity", "0.9", "--json"])
    layers = json.loads(capsys.readouterr().out)["layers"]
    real = [sk.analyze(model.get_submodule(each["name"]).weight).sparsity for each in layers]
    assert [each["sparsity"] for each in layers] == pytest.approx(real, abs=0.01)
    assert sum(each < 0.01 for each in real) == 1


@pytest.mark.parametrize("sparsity", ["0.5", "2:4"])
def test_a_supposition_takes_no_zeros_away(tmp_path, capsys, sparsity):
    save_file(model_with(0.8).state_dict(), path := tmp_path / "model.safetensors")
    main(["explain", str(path), "--if-sparsity", sparsity, "--json"])
    layers = json.loads(capsys.readouterr().out)["layers"]
    assert [each["sparsity"] for each in layers] == pytest.approx([0.8, 0.8], abs=0.01)


def test_the_code_for_a_compact_file_gives_the_dtype_that_was_supposed(tmp_path, capsys):
    sk.save(model_with(0.9), path := tmp_path / "model.safetensors")
    main(["explain", str(path), "--dtype", "bfloat16"])
    names = {"sparsekit": sk, "torch": torch, "model": model_with(0.0)}
    exec(code_in(capsys.readouterr().out)[0], names)
    assert {each.dtype for each in names["model"].parameters()} == {torch.bfloat16}
    assert "numba" in names["model"][0].plan(1).backend


@pytest.mark.parametrize(("pruned", "is_blamed"), [(1, True), (6, False)])
def test_a_dense_layer_is_blamed_only_if_the_time_goes_there(pruned, is_blamed):
    layers = [pruned_linear(256, 256, sparsity=0.4) for _ in range(pruned)]
    model = nn.Sequential(*layers, nn.Linear(256, 512))
    report = " ".join(str(sk.explain(model, rows=64, backend="dense")).split())
    assert "The zeros bring nothing here" in report
    assert ("the time goes to" in report) == is_blamed


def test_a_stock_convolution_is_priced_alike_beside_floats_and_int8():
    model = nn.Sequential(nn.Conv2d(64, 64, 3))
    reports = [sk.explain(copy.deepcopy(model), quantize=each) for each in (None, "int8")]
    floats, rounded = (each.to_dict()["layers"][0]["plans"][0] for each in reports)
    assert rounded["stock_seconds"] == pytest.approx(floats["stock_seconds"], rel=0.01)
