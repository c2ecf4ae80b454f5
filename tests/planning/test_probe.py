"""The quick timing that fits the packaged prices to a machine with no profile."""

import dataclasses
import itertools

import pytest
import torch
from torch import nn

import sparsekit as sk
from sparsekit.backends.registry import BACKENDS
from sparsekit.backends.source import runtime
from sparsekit.cli.main import main
from sparsekit.errors import KernelError
from sparsekit.host import disk
from sparsekit.host.timing import Timer, Timing
from sparsekit.planning import packaged, store
from sparsekit.planning.cost_model import Model
from sparsekit.planning.probes import cache, cpu, first_use
from sparsekit.planning.probes.rescaling import TOLERANCE, Reading, Readings, rescaled
from sparsekit.weights.formats import FORMATS
from sparsekit.weights.synthetic import pruned

from ..helpers import mlp, problem, threads
from .test_profiles import favouring

WEIGHT = pruned((512, 512), 0.7)
USUAL = packaged.section("float32")


def readings_of(models, section=USUAL, launch=None):
    """What a probe would read on a machine that these models describe exactly."""
    kinds = {}
    for kind, entrants in [("libraries", cpu.LIBRARIES), ("kernels", cpu.KERNELS)]:
        kinds[kind] = found = {}
        for each in (each for each in entrants if each.name in section.models):
            cases = [(cpu.TINY_SHAPE, cpu.TINY_ROWS)]
            cases += [(cpu.SHAPE, rows) for rows in each.rows]
            for shape, rows in cases:
                work = BACKENDS[each.name].work(problem(shape, each.sparsity), rows)
                reading = Reading(rows, work, models[each.name].seconds(work))
                found.setdefault(each.name, []).append(reading)
    return Readings(**kinds, kin={"numba_lists_gemv_deep": "numba_lists_gemv_128"}, launch=launch)


def seconds(models, name, rows, shape=(2048, 768)):
    return models[name].seconds(BACKENDS[name].work(problem(shape, 0.7), rows))


def assert_near(models, truth, names, within):
    for name, rows in itertools.product(names, (1, 8, 40, 300)):
        ratio = seconds(models, name, rows) / seconds(truth, name, rows)
        assert 1 / within < ratio < within, (name, rows)


def test_a_machine_that_is_slower_all_round_scales_every_price():
    """A launch is not scaled but timed apart, and takes the same time in every kernel."""
    launch, truth = 1e-5, {name: model.scaled(3) for name, model in USUAL.models.items()}
    for name, model in truth.items():
        if "launch" in model.prices:
            truth[name] = dataclasses.replace(model, prices={**model.prices, "launch": launch})
    found = rescaled(USUAL, readings_of(truth, launch=launch))
    assert_near(
        found.models,
        truth,
        ["dense", "numba_bitmask_gemm", "numba_csr", "numba_lists_gemv_64"],
        1.01,
    )
    assert found.control == pytest.approx(3 * USUAL.control, rel=0.1)


@pytest.mark.parametrize("factor", [5, 0.2])
def test_dense_prices_that_are_far_out_are_mended_alone(factor):
    wrong = {name: USUAL.models[name].scaled(factor) for name in ("dense", "dense_packed")}
    section = dataclasses.replace(USUAL, models=USUAL.models | wrong)
    found = rescaled(section, readings_of(USUAL.models)).models
    assert_near(found, USUAL.models, wrong, TOLERANCE * 1.01)
    assert_near(found, USUAL.models, ["numba_bitmask_gemm", "numba_bitmask_gemv"], 1.001)


def test_a_matrix_unit_speeds_up_many_rows_and_not_one():
    prices = USUAL.models["dense_packed"].prices
    faster = {f"products_at_{rows}_rows" for rows in (16, 32, 64, 256)}
    quick = {kind: price / 10 if kind in faster else price for kind, price in prices.items()}
    truth = USUAL.models | {"dense_packed": Model(quick, 0.1)}
    found = rescaled(USUAL, readings_of(truth)).models
    for rows in (1, 300):
        expected = seconds(truth, "dense_packed", rows)
        assert seconds(found, "dense_packed", rows) == pytest.approx(expected, rel=0.35)


def test_a_kernel_stands_for_its_kin_and_the_launch_is_as_timed():
    truth = USUAL.models | {"numba_lists_gemv_128": USUAL.models["numba_lists_gemv_128"].scaled(4)}
    found = rescaled(USUAL, readings_of(truth)).models
    slowdown = seconds(found, "numba_lists_gemv_deep", 1) / seconds(
        USUAL.models, "numba_lists_gemv_deep", 1
    )
    assert 2 < slowdown < 4  # less than was read, since a call and a launch were in the reading
    found = rescaled(USUAL, readings_of(USUAL.models, launch=4e-5)).models
    assert {found[name].prices["launch"] for name in ("numba_bitmask_gemm", "numba_csr")} == {4e-5}


def as_a_new_process(monkeypatch):
    monkeypatch.setattr(cache, "_taken", {})
    monkeypatch.setattr(first_use, "_tried", set())
    cache._stored.cache_clear()
    store._pricing.cache_clear()


@pytest.fixture
def probes(monkeypatch):
    """The formats that have been probed. Each probe finds dense a thousand times as fast."""
    taken = []

    def readings(format, is_2_4):
        taken.append(format.name)
        section = packaged.section(format.name)
        dense = {
            name: model.scaled(1e-3) for name, model in section.models.items() if name == "dense"
        }
        return readings_of(section.models | dense, section)

    monkeypatch.delenv("SPARSEKIT_NO_PROBE")
    monkeypatch.setattr(cpu, "readings", readings)
    as_a_new_process(monkeypatch)
    yield taken
    for path in disk.own_files("probes"):
        path.unlink()
    as_a_new_process(monkeypatch)


def explain_a_file(folder):
    sk.save(mlp(), folder / "layers.safetensors")
    return sk.explain(folder / "layers.safetensors")


def convert_a_tied_layer(_):
    model = nn.Sequential(nn.Embedding(64, 32), nn.Linear(32, 64))
    model[1].weight = model[0].weight
    return sk.convert(model)


@pytest.mark.filterwarnings("ignore:no layer was converted")
@pytest.mark.parametrize(
    "first",
    [
        lambda _: sk.prepare(WEIGHT),
        lambda _: sk.convert(mlp()),
        lambda _: sk.explain(WEIGHT),
        explain_a_file,
        convert_a_tied_layer,
    ],
)
def test_the_first_decision_probes_once_and_says_so(first, probes, tmp_path, caplog, monkeypatch):
    first(tmp_path)
    plan = sk.prepare(WEIGHT).plan(8)
    assert plan.backend == "dense"
    assert "quick timing; not calibrated" in plan.reason
    assert sk.explain(WEIGHT).to_dict()["plans"][0]["basis"] == "probed"
    as_a_new_process(monkeypatch)
    assert sk.prepare(WEIGHT).plan(8) == plan
    assert probes == ["float32"]
    assert caplog.text.count("timed this machine briefly in float32") == 1


def test_each_format_has_a_probe_and_a_report_on_int8_needs_its_floats_too(probes, capsys):
    sk.prepare(WEIGHT.bfloat16(), quantize="int8")
    assert probes == ["int8"]
    sk.explain(WEIGHT.bfloat16(), quantize="int8")
    assert probes == ["int8", "bfloat16"]
    main(["info"])
    assert "quick timing in int8, bfloat16" in capsys.readouterr().out
    main(["cache", "clear"])
    assert disk.own_files("probes") == []


def test_no_call_probes(probes):
    layer, x = sk.SparseLinear(512, 512), torch.randn(3, 512)
    for _ in range(2):
        layer(x).sum().backward()
        layer.weight.data.copy_(WEIGHT)
    sk.linear(x, WEIGHT)
    sk.matmul(WEIGHT.to_sparse(), x.T)
    assert probes == []


@pytest.mark.parametrize("why", ["off", "calibrated", "named", "forced", "forked"])
def test_when_there_is_no_probe(why, probes, own_profile, tmp_path, monkeypatch):
    if why == "off":
        monkeypatch.setenv("SPARSEKIT_NO_PROBE", "1")
    elif why == "calibrated":
        store.save(favouring("numba_bitmask_gemm"), own_profile)
    elif why == "named":
        profile = store.save(favouring("numba_bitmask_gemm", "float16"), tmp_path / "profile.json")
        monkeypatch.setenv("SPARSEKIT_PROFILE", str(profile.path))
    elif why == "forked":
        monkeypatch.setattr(runtime().threads, "is_forked", True)
    plan = sk.prepare(WEIGHT, backend="numba_bitmask_gemm" if why == "forced" else None).plan(8)
    assert probes == []
    assert "quick timing" not in plan.reason


def test_the_setting_and_a_profile_each_overrule_a_kept_probe(probes, own_profile, monkeypatch):
    assert sk.prepare(WEIGHT).plan(8).backend == "dense"
    with monkeypatch.context() as patch:
        patch.setenv("SPARSEKIT_NO_PROBE", "1")
        assert sk.prepare(WEIGHT).plan(8).reason.endswith("(default prices, not calibrated)")
    store.save(favouring("numba_bitmask_gemm"), own_profile)
    assert sk.prepare(WEIGHT).plan(8).backend == "numba_bitmask_gemm"


def test_a_damaged_probe_or_one_of_other_prices_is_taken_again(probes, monkeypatch):
    sk.prepare(WEIGHT)
    (path,) = disk.own_files("probes")
    path.write_bytes(path.read_bytes()[:-40])
    as_a_new_process(monkeypatch)
    sk.prepare(WEIGHT)
    as_a_new_process(monkeypatch)
    monkeypatch.setattr(packaged, "fingerprint", lambda: 0)
    monkeypatch.setattr(cache, "_identity", cache._identity.__wrapped__)
    sk.prepare(WEIGHT)
    assert probes == ["float32"] * 3


def test_with_no_cache_a_probe_serves_its_own_process(probes, monkeypatch):
    monkeypatch.setenv("SPARSEKIT_NO_CACHE", "1")
    assert [sk.prepare(WEIGHT).plan(8).backend for _ in range(2)] == ["dense"] * 2
    assert probes == ["float32"]


@pytest.mark.parametrize("error", [cpu.Inconclusive, KernelError])
def test_a_probe_that_fails_changes_and_keeps_nothing(error, probes, monkeypatch, caplog):
    def readings(format, is_2_4):
        probes.append(format.name)
        raise error

    monkeypatch.setattr(cpu, "readings", readings)
    reasons = {sk.prepare(WEIGHT).plan(8).reason for _ in range(2)}
    assert all(each.endswith("(default prices, not calibrated)") for each in reasons)
    assert (probes, disk.own_files("probes")) == (["float32"], [])
    assert ("too busy" in caplog.text) == (error is cpu.Inconclusive)


@pytest.fixture
def patient(monkeypatch):
    """A probe with no limits, whose races call everything once and report a millisecond."""

    def race(self, calls):
        for call in calls.values():
            self.clock()
            call()
        return dict.fromkeys(calls, Timing(1e-3, 0.0))

    monkeypatch.setattr(Timer, "race", race)
    for limit in ("SECONDS", "SLOWEST_LAUNCH", "SLOWEST_CALL"):
        monkeypatch.setattr(cpu, limit, 1e9)
    monkeypatch.setattr(cpu, "LEAST_RUNNING", 0)


@pytest.mark.slow
@pytest.mark.parametrize("name", FORMATS)
def test_a_real_probe_prices_every_backend(name, patient):
    state = torch.get_rng_state()
    with threads(2):
        found = cpu.readings(FORMATS[name], is_2_4=name == "float16")
    assert torch.equal(state, torch.get_rng_state())
    assert found.launch >= 0
    assert ("dense" in found.libraries) == (name != "int8")
    assert ("numba_int8_dense" if name == "int8" else "numba_bitmask_gemm") in found.kernels
    assert ("numba_2_4_gemm" in found.kernels) == (name == "float16")
    section = packaged.section(name)
    scaled = rescaled(section, found)
    assert scaled.models.keys() == section.models.keys()
    assert all(scaled.models[each] != section.models[each] for each in section.models)


@pytest.mark.slow
@pytest.mark.parametrize("why", ["slow launch", "often off its core", "out of time"])
def test_a_real_probe_gives_up_on_a_busy_or_slow_machine(why, patient, monkeypatch):
    if why == "slow launch":
        monkeypatch.setattr(cpu, "SLOWEST_LAUNCH", -1)
    elif why == "often off its core":
        monkeypatch.setattr(cpu, "LEAST_RUNNING", 0.75)
        monkeypatch.setattr(cpu.time, "thread_time", lambda: 0.0)
    else:
        monkeypatch.setattr(cpu, "SECONDS", 20)
        monkeypatch.setattr(cpu, "working_clock", itertools.count().__next__)
    with threads(2), pytest.raises(cpu.Inconclusive):
        cpu.readings(FORMATS["float32"])
