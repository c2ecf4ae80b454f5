import json

import pytest
import torch
from torch import nn

import sparsekit as sk

from ..helpers import converted_names, mlp

pytestmark = pytest.mark.usefixtures("fixed_prices")


def words(report):
    return " ".join(str(report).split())


@pytest.mark.parametrize("options", [{}, {"rows": 7, "memory_budget": 0.1}, {"backend": "numba"}])
def test_it_describes_exactly_what_convert_then_does(options):
    model = nn.ModuleList([mlp(0.95), mlp(0.93)])
    before = sk.explain(model, **options).to_dict()
    assert converted_names(model) == []
    after = sk.explain(sk.convert(model, **options)).to_dict()
    assert json.loads(json.dumps(after)) == after
    assert before["totals"] == after["totals"]
    for planned, done in zip(before["layers"], after["layers"], strict=True):
        layer = model.get_submodule(done["name"])
        assert (planned["status"], done["status"]) == ("to convert", "converted")
        assert done["nbytes"] == layer.nbytes == pytest.approx(planned["nbytes"], rel=0.2)
        assert all(layer.plan(p["rows"]).backend == p["backend"] for p in planned["plans"])


def test_it_opens_with_the_gain_and_folds_repeated_layers_into_100_columns():
    model = nn.ModuleDict({"a_long_name" * 9 + "\x1b[2J": mlp(), "table": nn.Embedding(1000, 250)})
    report = sk.explain(model, rows=range(16, 144, 16))
    assert words(report).startswith("Convert this model: its linear layers should run at")
    assert "Converting covers 100% of this model's weights" in words(report)
    assert "sparsekit.convert(model, rows=[16, 32," in words(report)
    assert "embeddings (1.00 MB)" in words(report)
    assert str(report).count("256x256") == 1
    assert "\\x1b[2J.* (3)" in str(report)
    assert max(map(len, str(report).splitlines())) <= 100
    for total in report.to_dict()["totals"]:
        assert total["speedup"] == pytest.approx(total["from_sparsity"] * total["from_kernels"])


def test_a_lightly_pruned_network_is_told_what_would_pay_and_what_is_left_alone():
    model = nn.Sequential(nn.ConvTranspose2d(64, 64, 3), nn.Linear(2048, 1000))
    model[1].weight.data[torch.rand(1000, 2048) < 0.05] = 0
    report = sk.explain(model, rows=256)
    needed, report = report.to_dict()["totals"][0]["break_even_sparsity"], words(report)
    assert "The zeros bring nothing here." in report
    assert f" {needed:.0%} To convert:" in report  # the table's last cell
    assert "convolutions (147 kB)" in report
    assert "no linear layers" in words(sk.explain(nn.Tanh()))


def test_an_unpruned_model_is_told_what_int8_and_pruning_would_bring():
    report = sk.explain(mlp(0), rows=[1, 64])
    assert words(report).startswith("This model is not pruned, so try int8")
    assert "mask" not in words(report)
    assert "For int8: model = sparsekit.convert(model, rows=[1, 64], quantize='int8')" in words(
        report
    )
    assert "To prune: sparsekit.prune(model, 0.5, batches)" in words(report)
    supposed = report.to_dict()["if_pruned"]
    assert [each["sparsity"] for each in supposed] == [0.5, 0.9]
    for each in supposed:
        pruned = sk.prune(mlp(0), each["sparsity"], method="magnitude")
        real = sk.explain(pruned, rows=[1, 64]).to_dict()
        assert each["speedups"] == pytest.approx([t["speedup"] for t in real["totals"]], rel=0.05)
        assert real["if_pruned"] == []
