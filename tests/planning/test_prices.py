"""No work is free, and a new backend or format needs little to get prices."""

import dataclasses
import math
import re
import runpy
from pathlib import Path

import pytest
import torch

import sparsekit as sk
from sparsekit.backends.cpu.bitmask import BitmaskGemm
from sparsekit.backends.registry import BACKENDS, DENSE
from sparsekit.cli.main import main
from sparsekit.ops.packing import pack
from sparsekit.options import Options
from sparsekit.planning import choice, packaged, planner, prices, store
from sparsekit.planning.cost_model import Model
from sparsekit.planning.estimator import Estimator
from sparsekit.planning.profiles import Profile, Section, decode, encode
from sparsekit.weights.formats import FLOAT_FORMATS, FORMATS, Format
from sparsekit.weights.formats.quantized import in_format
from sparsekit.weights.synthetic import pruned

from ..backends import counted_work
from ..helpers import CPU_BACKENDS, EVERY_INT8_BACKEND, problem

WEIGHT = pruned((512, 512), 0.6)
# Cache misses of weights wider than any that calibration times. They cost the dearest like price.
NEVER_TIMED = {
    "numba_lists_block_128": {"lines_from_l3"},
    "numba_lists_gemv_deep": {"entries_from_l2"},
}
FILES = {
    "avx512": "avx512",
    "avx512_amd": "avx512",
    "avx512_znver4": "avx512",
    "avx2": "avx2",
    "avx2_amd": "avx2",
    "portable": "portable",
}


@pytest.fixture(autouse=True)
def fresh_prices():
    yield forget_prices()
    forget_prices()


def forget_prices():
    packaged.section.cache_clear()
    store._pricing.cache_clear()


@pytest.fixture
def copy_of_walk(monkeypatch):
    copy = type("Copy", (BitmaskGemm,), {"name": "numba_copy"})()
    monkeypatch.setitem(BACKENDS, copy.name, copy)
    return copy


def test_a_kind_of_work_with_no_price_costs_as_much_as_the_dearest_like_it():
    model = Model({"call": 1e-6, "products": 1e-9, "sums": 4e-9}, 0.1)
    assert model.seconds({"new": 100}) == model.seconds({"sums": 100})
    assert model.seconds({"launch": 3}) == pytest.approx(3e-6)
    assert model.seconds({"bytes_from_l2": 100}) >= model.seconds({"sums": 100})


def test_a_backend_with_no_prices_is_never_chosen_but_can_be_forced(copy_of_walk):
    for options in ({}, {"backend": "numba"}, {"memory_budget": 0.5}, {"memory_budget": 9}):
        packed = sk.prepare(WEIGHT, **options)
        assert "numba_copy" not in {packed.plan(rows).backend for rows in (1, 16, 128, 1024)}
    assert "numba_copy" not in str(sk.explain(WEIGHT))
    forced = sk.prepare(WEIGHT, backend="numba_copy")
    assert math.isnan(forced.plan(8).seconds)
    assert "sparsekit calibrate" in forced.plan(8).reason
    torch.testing.assert_close(sk.linear(torch.eye(512), forced), WEIGHT.T)


@pytest.mark.filterwarnings("ignore:the machine was busy")
@pytest.mark.slow
def test_calibrating_gives_it_prices(copy_of_walk, own_profile, brief):
    sk.calibrate(effort="quick", dtypes="float32")
    assert sk.prepare(WEIGHT, backend="numba_copy").plan(8).reason.endswith("(calibrated)")


def test_prices_from_one_host_serve_every_kind_of_cpu(copy_of_walk, monkeypatch, tmp_path):
    for file in packaged.FOLDER.glob("*.json"):
        (tmp_path / file.name).write_bytes(file.read_bytes())
    monkeypatch.setattr(packaged, "FOLDER", tmp_path)
    script = runpy.run_path(str(Path(__file__).parents[2] / "experiments" / "default_prices.py"))
    old = decode((tmp_path / "avx2_amd.json").read_bytes())
    slower = {name: model.scaled(3) for name, model in old.sections[0].models.items()}
    measured = dataclasses.replace(
        old.sections[0], models=slower | {"numba_copy": slower["numba_bitmask_gemm"]}
    )
    new = script["with_backends"](old, [measured], ["numba_copy"])
    assert (
        new.sections[0].models["numba_bitmask_gemm"] == old.sections[0].models["numba_bitmask_gemm"]
    )
    (tmp_path / "avx2_amd.json").write_bytes(encode(new))
    rows = 48  # at which every target walks alike, with no tiles
    for name, target in FILES.items():
        monkeypatch.setattr(packaged, "own_file", lambda name=name: tmp_path / f"{name}.json")
        forget_prices()
        asked = problem(sparsity=0.6, cpu=counted_work.CPUS[target])
        estimator = Estimator(asked, prices.price(None, "cpu", "float32", 2))
        ratio = (
            estimator(copy_of_walk, rows).seconds
            / estimator(BACKENDS["numba_bitmask_gemm"], rows).seconds
        )
        assert ratio == pytest.approx(1) if name == "avx2_amd" else 1 / 1.5 < ratio < 1.5, name


@pytest.mark.parametrize("name", FILES)
@pytest.mark.slow
def test_every_kind_of_cpu_has_a_price_for_all_of_todays_work(name, monkeypatch):
    monkeypatch.setattr(packaged, "own_file", lambda: packaged.FOLDER / f"{name}.json")
    for asked in counted_work.problems(counted_work.CPUS[FILES[name]]):
        models = prices.price(None, "cpu", asked.format.name, 2).models
        for backend in map(BACKENDS.get, CPU_BACKENDS):
            is_absent = backend.name == "dense_packed" and asked.format.short_name in (
                "fp16",
                "fp64",
            )
            if asked.format in backend.formats and not is_absent:
                works = [backend.work(asked, rows) for rows in (1, 3, 8, 17, 129, 2000)]
                kinds = {kind for work in works for kind, count in work.items() if count}
                kinds -= NEVER_TIMED.get(backend.name, set())
                assert kinds - set(models[backend.name].prices) == set(), (
                    backend.name,
                    asked.format,
                )


@pytest.mark.parametrize("name", FILES)
def test_every_kind_of_cpu_has_a_price_for_all_int8_work(name, monkeypatch):
    monkeypatch.setattr(packaged, "own_file", lambda: packaged.FOLDER / f"{name}.json")
    section = packaged.section("int8")
    assert 0.5 < section.control / packaged.section("float32").control < 2
    for asked in counted_work.int8_problems(counted_work.CPUS[FILES[name]]):
        for backend in map(BACKENDS.get, EVERY_INT8_BACKEND):
            works = [backend.work(asked, rows) for rows in (1, 17, 2000)]
            kinds = {kind for work in works for kind, count in work.items() if count}
            assert kinds <= set(section.models[backend.name].prices)


@pytest.mark.parametrize(
    ("maker", "core", "expected"),
    [
        ("AMD EPYC", "znver4", "avx512_znver4.json"),
        ("AMD EPYC", "znver5", "avx512_amd.json"),
        ("Intel Xeon", "icelake-server", "avx512.json"),
    ],
)
def test_a_cpu_takes_the_nearest_file(maker, core, expected, monkeypatch):
    target = dataclasses.replace(counted_work.CPUS["avx512"].target, cpu=core)
    monkeypatch.setattr(packaged, "host_target", lambda: target)
    monkeypatch.setattr(packaged.machine, "cpu_name", lambda: maker)
    assert packaged.own_file().name == expected


def test_wide_windows_are_priced_like_narrow_ones_where_they_could_not_be_timed(monkeypatch):
    monkeypatch.setattr(packaged, "own_file", lambda: packaged.FOLDER / "avx512_amd.json")
    models = packaged.section("int8").models
    assert models["numba_int8_wide"].prices == models["numba_int8_windows"].prices


def test_a_stored_model_gets_packaged_prices_for_work_that_it_never_met():
    section = packaged.section("float32")
    stored = Model({"call": 0.5}, 0.1, BACKENDS["numba_bitmask_gemm"].revision)
    own = dataclasses.replace(section, models={"numba_bitmask_gemm": stored})
    found = (
        prices.price(Profile({}, (own,)), "cpu", "float32", 2).models["numba_bitmask_gemm"].prices
    )
    assert found["call"] == 0.5
    assert found["products"] == pytest.approx(
        section.models["numba_bitmask_gemm"].prices["products"], 0.1
    )


def test_prices_outlive_a_revision_that_only_added_work():
    stored = Model({"call": 1e-6, "products_at_256_rows": 1e-11, "bytes_from_l2": 1e-12}, 0.1, 1)
    usual = packaged.section("float32")
    own = dataclasses.replace(usual, models={**usual.models, "dense": stored})
    assert "dense" not in prices.outdated(own)
    found = prices.price(Profile({}, (own,)), "cpu", "float32", 2).models["dense"]
    assert found.revision == DENSE.revision
    assert found.prices["copies"] == found.prices["tall_copies"] == 0
    assert found.prices["products_at_256_rows"] == 1e-11


def test_a_new_format_is_refused_by_every_backend_that_does_not_name_it(monkeypatch):
    monkeypatch.setitem(FORMATS, "int4", new := Format("int4", "i4", 1, "float32"))
    assert new not in FLOAT_FORMATS
    asked = dataclasses.replace(problem(sparsity=0.5, is_2_4=True, block=(4, 2)), format=new)
    assert planner.candidates(asked, None) == [DENSE]
    estimator = Estimator(asked, prices.price(None, "cpu", "int4", 2))
    plan = choice.plan(estimator, planner.select(estimator, Options()), Options(), 8)
    assert (plan.backend, math.isnan(plan.seconds)) == ("dense", True)


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:the machine was busy")
def test_a_new_format_and_its_backend_are_calibrated_and_reported_with_no_other_change(
    copy_of_walk, own_profile, brief, monkeypatch, capsys
):
    monkeypatch.setitem(FORMATS, "new", new := Format("new", "n", 32, "float32"))
    monkeypatch.setattr(copy_of_walk, "formats", (new,))
    assert main(["calibrate", "--quick", "--dtype=new", "--verbose"]) == main(["info"]) == 0
    assert re.search(r"\nnew, .*numba_copy +new\n", capsys.readouterr().out, re.S)
    plan = pack(in_format(WEIGHT, new), Options(backend="numba")).plan(8)
    assert (plan.backend, plan.reason.endswith("(calibrated)")) == ("numba_copy", True)


@pytest.mark.parametrize("name", ["numba_lists_gemm_64", "numba_lists_gemm_128"])
def test_a_leftover_row_counts_as_less_than_half_a_vector_with_avx512(name):
    own = problem((2048, 1024), 0.8, cpu=counted_work.CPUS["avx512"])
    whole, one_more, a_vector_more = (BACKENDS[name].work(own, n)["products"] for n in (32, 33, 48))
    assert whole < one_more < (whole + a_vector_more) / 2


@pytest.mark.parametrize(("rows", "kind"), [(64, "narrow_trips"), (128, "trips"), (128, "loads")])
def test_a_leftover_row_costs_tiles_as_much_whichever_work_bears_their_price(rows, kind):
    own = problem((2048, 1024), 0.7, cpu=counted_work.CPUS["avx512"])
    whole, one_more = (BACKENDS["numba_lists_tiled_64"].work(own, n) for n in (rows, rows + 1))
    growth = one_more["products"] / whole["products"]
    assert one_more[kind] / whole[kind] == pytest.approx(growth, abs=0.01)
    assert growth > 1.04


def test_prices_outlive_a_revision_that_only_counts_leftover_rows_differently():
    old = Model({"products": 1e-9}, 0.1, revision=2)
    section = Section("cpu", "float32", 2, 1.0, {"numba_lists_gemm_128": old}, 0.1)
    assert packaged.current_models(section)["numba_lists_gemm_128"].prices == old.prices
