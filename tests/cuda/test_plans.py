"""Decisions and reports for an H100 that is only described."""

import copy
import csv
import dataclasses
import json
import logging
import statistics
from pathlib import Path

import pytest
import torch
from torch import nn

import sparsekit as sk
from sparsekit.backends.contract import Problem
from sparsekit.backends.cuda import launching
from sparsekit.backends.registry import BACKENDS, CPU, DENSE
from sparsekit.cli.main import main
from sparsekit.host.timing import Timing
from sparsekit.options import Options
from sparsekit.planning import choice, packaged, planner, store
from sparsekit.planning.analysis import estimator_for
from sparsekit.planning.cost_model import on_the_device
from sparsekit.planning.measuring import Contest
from sparsekit.planning.probes import cache, first_use
from sparsekit.planning.probes import gpu as gpu_probing
from sparsekit.planning.profiles import Profile, this_machine
from sparsekit.weights import synthetic
from sparsekit.weights.formats import FORMATS
from sparsekit.weights.structure import imagined

from ..helpers import TRITON, problem, run_python
from .stand_ins import CARDS, H100

SHAPES = [(1024, 4096), (2048, 2048), (4096, 4096), (5632, 2048), (14336, 4096), (28672, 8192)]


def estimator(shape, zeros, format="bfloat16", is_frozen=True):
    is_2_4 = zeros == "2:4"
    structure = imagined(shape, 0.5 if is_2_4 else float(zeros), is_2_4)
    here = Problem.here(structure, torch.bfloat16, CPU, format=FORMATS[format])
    return estimator_for(dataclasses.replace(here, is_frozen=is_frozen))


def plans(own, counts, **options):
    options = Options(**options)
    selection = planner.select(own, options)
    return [choice.plan(own, selection, options, rows) for rows in counts]


def chosen(own, counts, **options):
    return [plan.backend for plan in plans(own, counts, **options)]


@pytest.mark.parametrize(
    ("card", "missing", "why"),
    [
        ("sm_75", (), "needs compute capability 8.0, and Turing card has 7.5"),
        ("rocm", (), "for NVIDIA's GPUs"),
        ("sm_80", ("triton",), "needs Triton, which is not installed"),
        ("sm_80", ("compiler",), "needs a C compiler"),
    ],
)
def test_refusals(card, missing, why, monkeypatch):
    monkeypatch.setattr(launching, "_missing_tool", launching._missing_tool.__wrapped__)
    monkeypatch.setattr("importlib.util.find_spec", lambda _: None if "triton" in missing else True)
    monkeypatch.setattr("shutil.which", lambda _: None if "compiler" in missing else "gcc")
    monkeypatch.delenv("CC", raising=False)
    asked = dataclasses.replace(problem(dtype=torch.float16, is_2_4=True), gpu=CARDS[card])
    assert all(why in BACKENDS[name].refusal(asked) for name in TRITON)


@pytest.mark.slow
def test_triton_is_not_imported_until_a_kernel_is_needed():
    run_python("""
        import sys, torch, sparsekit as sk
        sk.explain(sk.prepare(torch.eye(64)))
        assert "triton" not in sys.modules
    """)


@pytest.mark.parametrize("shape", SHAPES)
@pytest.mark.parametrize("zeros", [0.0, 0.5, 0.9, 0.99, "2:4"])
@pytest.mark.parametrize("is_frozen", [False, True])
def test_by_default_no_planned_row_count_is_much_slower_than_stock(
    described, shape, zeros, is_frozen
):
    own, counts = estimator(shape, zeros, is_frozen=is_frozen), (1, 4, 16, 128, 1024)
    for rows, plan in zip(counts, plans(own, counts), strict=True):
        assert plan.seconds <= 1.1 * own(DENSE, rows).seconds


@pytest.mark.parametrize("rows", [16, 64, 256, 1024, 4096, 20_000])
def test_no_product_is_free(described, rows):
    here = Problem.here(imagined((4096, 4096), 0.5, False), torch.float32, CPU)
    own = estimator_for(dataclasses.replace(here, is_frozen=True))
    assert own(BACKENDS["torch_csr"], rows).seconds > 2 * own(DENSE, rows).seconds
    assert 2 * 4096**2 * rows / own(DENSE, rows).seconds < 67e12  # an H100's peak, in float32


def test_an_eager_layer_pays_for_the_host_and_a_frozen_one_does_not(described):
    gains = {}
    for is_frozen in (False, True):
        own = estimator((2048, 2048), 0.9, is_frozen=is_frozen)
        gains[is_frozen] = own(DENSE, 1).seconds / own(BACKENDS["triton_gaps"], 1).seconds
        assert (own(DENSE, 1).seconds < 10e-6) == is_frozen
    assert gains[False] < 1.3 < 1.6 < gains[True]


def test_generation_takes_gaps_and_unpacks_them_for_a_prompt(described):
    own = estimator((14336, 4096), 0.5)
    assert chosen(own, (1, 128)) == ["dense"] * 2
    token, prompt = plans(own, (1, 128), generates=True)
    assert (token.backend, prompt.backend) == ("triton_gaps", "triton_gaps_unpack")
    assert "pass rows=128" in prompt.reason
    assert chosen(estimator((14336, 4096), 0.2), (1,), generates=True) == ["dense"]
    own = estimator((14336, 4096), "2:4", "int8")
    assert chosen(own, (1, 16, 1024), generates=True) == [*["triton_2_4"] * 2, "triton_2_4_unpack"]


def test_the_reason_names_the_options_with_which_zeros_would_pay(described):
    own = estimator((14336, 4096), 0.5)
    assert "would pay with rows=1 or memory_budget=2" in plans(own, (1,))[0].reason
    assert chosen(own, (1,), rows=(1,)) == ["triton_gaps"]
    assert chosen(own, (1, 128), memory_budget=2) == ["triton_gaps", "dense"]
    assert "would pay" not in plans(estimator((14336, 4096), 0.1), (1,))[0].reason


@pytest.mark.slow
def test_a_layer_that_is_left_says_what_would_make_it_pay(described):
    model = nn.Sequential(nn.Linear(4096, 4096, dtype=torch.bfloat16))
    model[0].weight.data = synthetic.pruned((4096, 4096), 0.7).bfloat16()
    with pytest.warns(sk.SparsekitWarning, match="at one row its zeros would pay .*rows=1"):
        sk.convert(model)
    for subject in (model, model[0].weight):
        report = sk.explain(subject)
        facts = json.loads(json.dumps(report.to_dict(), allow_nan=False))
        times = facts.get("totals", facts.get("plans"))[0]["gpu"]
        assert times["eager"]["seconds"] == times["eager"]["stock_seconds"]
        assert times["graph"]["stock_seconds"] > 1.5 * times["graph"]["seconds"]
        assert times["graph"]["dense_int8_seconds"] < times["eager"]["dense_int8_seconds"]
        assert "dense int8, in a graph" in str(report)
    assert str(sk.explain(model)).startswith("Freeze this model")
    assert "sparsekit.freeze(model, rows=1)" in str(sk.explain(model))


def measured():
    """experiments/gpu_layers.py's times. None of their shapes is among those of the fit."""
    with (Path(__file__).parents[2] / "data" / "gpu_layers_h100.csv").open() as file:
        rows = list(csv.DictReader(file))
    for row in rows:
        shape = int(row["n_out"]), int(row["n_in"])
        yield row, estimator(shape, row["zeros"], row["format"]), int(row["rows"])


def test_predictions_are_near_the_measured_times(described):
    errors = [
        abs(own(BACKENDS[name], rows).seconds * 1e6 / float(row[column]) - 1)
        for row, own, rows in measured()
        for name, column in [(row["backend"], "graph_us"), ("dense", "stock_graph_us")]
    ]
    assert statistics.median(errors) < 0.06
    assert statistics.quantiles(errors, n=10)[-1] < 0.15


def test_the_choice_is_near_the_best_that_the_spike_measured(described, shared):
    times = {}
    with (shared / "gpu" / "h100_layers.csv").open() as file:
        for row in csv.DictReader(file):
            if row["kernel"] != "cuBLAS" and row["rows"] != "to_dense" and row["format"] != "int8":
                key = (int(row["n_out"]), int(row["n_in"])), row["zeros"], int(row["rows"])
                times[key] = float(row["us"]), float(row["cublas_us"])
    regrets = []
    for (shape, zeros, rows), (ours, cublas) in times.items():
        is_dense = chosen(estimator(shape, zeros), (rows,), rows=(rows,)) == ["dense"]
        regrets.append((cublas if is_dense else ours) / min(ours, cublas))
    assert statistics.geometric_mean(regrets) < 1.03


@pytest.fixture
def probing(monkeypatch, tmp_path):
    monkeypatch.setenv("SPARSEKIT_CACHE_DIR", str(tmp_path))
    monkeypatch.delenv("SPARSEKIT_NO_PROBE")


@pytest.mark.slow
def test_a_probe_scales_the_prices_to_another_card_once(described, probing, monkeypatch, caplog):
    """The other card takes three times as long, and its host half as long."""
    models, asked = packaged.gpu_section(H100.label, "bfloat16").models, []

    def timed(factor, part):
        def times(contest, backends, rows, alone):
            (backend,) = backends
            asked.append(backend.name)
            work = part(backend.work(contest.problem, rows))
            return {backend.name: Timing(factor * models[backend.name].seconds(work), 0.0)}

        return times

    monkeypatch.setattr(Contest, "on_the_device", timed(3, on_the_device))
    monkeypatch.setattr(Contest, "on_the_host", timed(0.5, lambda _: {"host_call": 1}))
    monkeypatch.setattr(gpu_probing, "SHAPE", (4096, 2048))
    cases = [((14336, 4096), 0.7, "triton_gaps", 1), ((8192, 8192), "2:4", "triton_2_4", 16)]
    cases += [((2048, 2048), 0.0, "dense", 1), ((4096, 4096), 0.0, "dense", 4096)]
    before = [estimator(shape, zeros)(BACKENDS[name], rows) for shape, zeros, name, rows in cases]
    with caplog.at_level(logging.WARNING, "sparsekit"):
        for _ in range(2):
            first_use.probe_for(estimator((64, 64), 0.5).problem, Options())
    assert len(caplog.records) == 1
    assert set(asked) == set(models)
    after = [estimator(shape, zeros)(BACKENDS[name], rows) for shape, zeros, name, rows in cases]
    assert [each.seconds / 3 for each in after] == pytest.approx([e.seconds for e in before], 0.05)
    assert {each.basis for each in after} == {"probed"}
    host = cache.sections(H100.label)["bfloat16"].models["dense"].prices["host_call"]
    assert host == pytest.approx(models["dense"].prices["host_call"] / 2, 0.3)
    assert cache.sections() == {}  # the CPU's are apart


def test_a_profile_from_0_2_keeps_its_prices_and_gains_tritons(described, own_profile):
    old = copy.deepcopy(packaged.gpu_section(H100.label, "bfloat16"))
    prices = {k: 1.1 * v for k, v in old.models["dense"].prices.items() if k != "device_call"}
    dense = dataclasses.replace(old.models["dense"], prices=prices, revision=2)
    store.save(
        Profile(this_machine(), (dataclasses.replace(old, models={"dense": dense}),)), own_profile
    )
    own = estimator((14336, 4096), 0.7)
    assert own(DENSE, 1).basis == "calibrated"
    assert chosen(own, (1,), rows=(1,)) == ["triton_gaps"]


@pytest.mark.cuda
def test_a_probe_runs_on_this_card_and_leaves_nothing_behind(cuda, probing):
    weight = synthetic.pruned_on(cuda, (9216, 3072), 0.6).bfloat16()
    state = torch.cuda.get_rng_state(cuda)
    assert "scaled by a quick timing" in sk.prepare(weight, rows=1).plan(1).reason
    assert torch.equal(torch.cuda.get_rng_state(cuda), state)
    before = torch.cuda.memory_allocated()
    assert "scaled by a quick timing" in sk.prepare(weight, quantize="int8").plan(1).reason
    assert torch.cuda.memory_allocated() <= before


@pytest.mark.cuda
def test_measuring_a_frozen_layer_times_a_graph(cuda):
    layer = nn.Linear(4096, 4096, dtype=torch.bfloat16, device=cuda)
    layer.weight.data = synthetic.pruned_on(cuda, (4096, 4096), 0.9).bfloat16()
    assert (
        sk.freeze(layer, rows=1, measure=True, backend="triton")
        .plan(1)
        .reason.endswith("(measured)")
    )


@pytest.mark.slow
@pytest.mark.parametrize("flags", [[], ["--quantize", "int8"]])
def test_bench_gives_eager_and_graph_figures_beside_dense_int8(gpu, flags, capsys, monkeypatch):
    monkeypatch.setattr("sparsekit.planning.measuring.MOST_COPIES", 2)
    monkeypatch.setattr("sparsekit.report.bench.layer.ROUNDS", 2)
    case = ["--shape=16x64", "--sparsity=0.7", "--rows=1", "--dtype=bf16", f"--device={gpu}"]
    assert main(["bench", *case, *flags, "--verbose"]) == 0
    printed = " ".join(capsys.readouterr().out.split())
    assert all(
        words in printed for words in ("dense int8, in a graph", "triton_gaps_unpack", "eager")
    )
