import json
import re
import subprocess
import sys

import pytest
import torch
from safetensors.torch import save_file

import sparsekit as sk
from sparsekit.host.timing import Timer, Timing
from sparsekit.planning import measuring
from sparsekit.planning.cost_model import Model
from sparsekit.planning.estimator import Estimator
from sparsekit.planning.prices import Pricing, price
from sparsekit.report import crossover, text
from sparsekit.weights.synthetic import pruned

from ..helpers import problem, pruned_linear
from ..planning.test_profiles import FREE

WEIGHT = pruned((768, 512), 0.8)


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"rows": 7},
        {"memory_budget": 0.25},
        {"working_set": 1 << 32},
        {"backend": "torch_csr"},
        {"backend": "numba"},
    ],
)
def test_it_describes_exactly_what_prepare_does(options):
    packed = sk.prepare(WEIGHT, **options)
    for report in (sk.explain(WEIGHT, **options), sk.explain(packed)):
        facts = report.to_dict()
        assert json.loads(json.dumps(facts)) == facts
        assert facts["nbytes"] == pytest.approx(packed.nbytes, rel=0.1)
        for plan in facts["plans"]:
            assert sk.Plan(plan["backend"], plan["seconds"], plan["reason"]) == packed.plan(
                plan["rows"]
            )
            listed = [each["backend"] for each in plan["candidates"]] + list(facts["refusals"])
            assert sorted(listed) == sorted(sk.backend_names())
        assert max(map(len, str(report).splitlines())) <= 100


def test_a_layer_is_described_as_it_stands_unless_options_are_given():
    linear = pruned_linear(512, 512, sparsity=0.95)
    layer = sk.SparseLinear.from_linear(linear, backend="torch_csr", rows=3)

    def plans(*args, **options):
        return [
            (plan["rows"], plan["backend"])
            for plan in sk.explain(*args, **options).to_dict()["plans"]
        ]

    assert plans(layer) == [(3, "torch_csr")]
    assert plans(layer, rows=9) == [(9, "torch_csr")]
    assert plans(layer, rows=9, backend="dense") == [(9, "dense")]
    assert plans(linear) == plans(linear.weight)


def test_a_mask_that_was_never_applied_is_pointed_out():
    report = sk.explain(torch.rand(3072, 1024) + 1, rows=3072)
    assert "no zeros" in str(report)
    assert report.to_dict()["plans"][0]["backend"].startswith("dense")


def test_sparsity_pays_above_the_break_even_and_not_below():
    def plan(sparsity):
        weight = pruned((1024, 1024), sparsity)
        return sk.explain(weight, rows=256, backend="numba").to_dict()["plans"][0]

    even = plan(0.9)["break_even_sparsity"]
    assert (
        plan(even - 0.04)["speedup_over_best_dense"]
        < 1
        < plan(even + 0.04)["speedup_over_best_dense"]
    )


def test_the_best_dense_of_a_16_bit_weight_may_be_its_float32_copy():
    def pricing(seconds, widened=None):
        names = sk.backend_names()
        models = dict.fromkeys(names, Model(FREE | {"call": seconds}, 0.1))
        return Pricing(models, dict.fromkeys(names, "calibrated"), widened)

    half = problem(dtype=torch.bfloat16)
    for in_float32, best in [(1.0, 1.0), (9.0, 4.0)]:
        estimator = Estimator(half, pricing(4.0, pricing(in_float32)))
        assert crossover.best_dense(estimator, 8) == best
    assert (
        price(None, "cpu", "bfloat16", 2).widened.models == price(None, "cpu", "float32", 2).models
    )


def test_measuring_overrules_the_model_and_never_happens_in_a_forward_call(monkeypatch):
    races = []

    def race(self, calls, cold=None):
        races.append(list(calls))
        return {name: Timing(1e-3 if name == "dense" else 2e-3, 0.01) for name in calls}

    monkeypatch.setattr(Timer, "race", race)
    monkeypatch.setattr(measuring, "CLOSE", 1.5)
    linear = pruned_linear(512, 512, sparsity=0.95)
    assert sk.SparseLinear.from_linear(linear, rows=64).plan(64).backend != "dense"
    assert not races
    layer = sk.SparseLinear.from_linear(linear, rows=64, measure=True)
    assert (layer.plan(64).backend, layer.plan(64).seconds) == ("dense", 1e-3)
    assert sk.explain(layer).to_dict()["plans"][0]["basis"] == "measured"
    assert 1 < len(races[0]) < len(sk.backend_names())
    layer.load_state_dict(linear.state_dict())
    layer(torch.ones(64, 512))
    assert len(races) == 1


@pytest.mark.parametrize("shape", [(0, 4), (4, 0), (1, 1)])
def test_degenerate_weights_have_a_report(shape):
    assert "{}x{} float32".format(*shape) in str(sk.explain(torch.zeros(shape)))


def test_figures_are_written_for_people():
    assert [text.duration(s) for s in (2.5e-6, 0.0123, 12)] == ["2.50 us", "12.3 ms", "12.0 s"]
    assert [text.size(n) for n in (999, 1234, 5e9)] == ["999 B", "1.23 kB", "5.00 GB"]
    assert [text.percent(p) for p in (0.5, 0.9999, 1)] == ["50.0%", "99.99%", "100.0%"]
    assert text.printable("a\x1b[2Jé") == "a\\x1b[2Jé"


@pytest.mark.skipif(sys.platform == "win32", reason="it asks bash")
@pytest.mark.parametrize("name", ["my\u3000model", "a\xa0b 'c' $d", "a\u200cb\x1b[0m", "-a"])
def test_the_printed_command_names_the_real_folder(name, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (folder := tmp_path / name).mkdir()
    (folder / "config.json").write_text('{"model_type": "llama"}')
    weights = {f"model.layers.0.mlp.{n}_proj.weight": torch.randn(256, 256) for n in ("up", "down")}
    save_file(weights, folder / "model.safetensors")
    report = str(sk.explain(name, rows=1))
    word = re.search(r"sparsekit prune (.*) pruned", report)[1]
    seen = subprocess.run(["bash", "-c", f"printf %s {word}"], capture_output=True).stdout
    assert folder.samefile(seen.decode()) and not seen.startswith(b"-") and "\x1b" not in report
