import itertools

import numpy as np
import pytest
import torch

import sparsekit as sk
from sparsekit.calibration import run
from sparsekit.calibration.cases import cases
from sparsekit.calibration.fitting import fit_models, held_out_error
from sparsekit.calibration.sampling import Race, Sample
from sparsekit.planning import packaged, store
from sparsekit.planning.cost_model import Model
from sparsekit.planning.prices import CAUTION
from sparsekit.weights.formats import FORMATS
from sparsekit.weights.synthetic import pruned

from ..helpers import CPU_BACKENDS, INT8_BACKENDS


@pytest.mark.filterwarnings("ignore:the machine was busy")
@pytest.mark.slow
def test_it_measures_stores_and_is_then_used(own_profile, brief):
    state, threads = torch.get_rng_state(), torch.get_num_threads()
    profile = sk.calibrate(effort="quick", dtypes=torch.float32, threads=[1, threads])
    assert (torch.get_num_threads(), torch.equal(state, torch.get_rng_state())) == (threads, True)
    assert profile.path == own_profile
    assert store.current() == profile
    assert {section.threads for section in profile.sections} == {1, threads}
    assert set(CPU_BACKENDS) <= set(profile.sections[0].models)
    assert sk.prepare(pruned((64, 64), 0.9)).plan(1).reason.endswith("(calibrated)")


@pytest.mark.filterwarnings("ignore:the machine was busy")
@pytest.mark.slow
def test_it_creates_the_profile_that_the_environment_names(tmp_path, monkeypatch, brief):
    monkeypatch.setenv("SPARSEKIT_PROFILE", str(tmp_path / "new" / "fleet.json"))
    assert sk.calibrate(effort="quick", dtypes="float32") == store.current()
    assert (tmp_path / "new" / "fleet.json").is_file()


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"effort": "heroic"}, "'heroic'.*quick"),
        ({"dtypes": [torch.int16]}, "int16.*float32"),
        ({"dtypes": []}, "dtypes"),
        ({"threads": 0}, "threads is 0"),
        ({"device": "cuda:99"}, "'cuda:99'"),
        ({"device": "mps"}, "only the CPU and CUDA"),
        ({"device": "gpu"}, "give 'cpu'"),
    ],
)
def test_bad_arguments_are_refused_before_any_work(arguments, message, monkeypatch):
    monkeypatch.delattr(run, "measure_section")
    with pytest.raises(sk.SparsekitError, match=message):
        sk.calibrate(**arguments)


def test_it_never_overwrites_a_file_that_is_not_a_profile(tmp_path, monkeypatch):
    monkeypatch.delattr(run, "measure_section")
    (tmp_path / "notes").write_text("precious")
    for output in (tmp_path / "notes", tmp_path / "notes" / "profile.json", tmp_path):
        with pytest.raises(sk.SparsekitError, match="name another"):
            sk.calibrate(output=output)
    assert (tmp_path / "notes").read_text() == "precious"


def test_even_the_fewest_cases_cover_every_pattern_and_memory():
    first = list(itertools.islice(cases(), run.FEWEST_WEIGHTS))
    assert {case.pattern for case in first} == {"unstructured", "2:4", "block", "skewed"}
    assert {bool(case.working_set) for case in first} == {True, False}


def invented(noise):
    random = np.random.default_rng(0)
    return [
        [
            Race(
                [
                    Sample(name, {"products": size}, size * price * random.lognormal(0, noise))
                    for name, price in [("dense", 1e-9), ("torch_csr", 4e-9)]
                ],
                control=1e-4,
            )
        ]
        for size in 10 ** random.uniform(3, 7, 200)
    ]


@pytest.mark.filterwarnings("ignore:the machine was busy")
@pytest.mark.slow
def test_a_fit_to_few_weights_is_averaged_with_the_probe(own_profile, brief, monkeypatch):
    monkeypatch.setattr(run, "_probed_models", lambda _: {"dense": Model({"call": 1.0}, 0.1)})
    (section,) = sk.calibrate(effort="quick", dtypes=torch.float32).sections
    assert 0.5 < section.models["dense"].prices["call"] < 1
    assert section.models["dense_simd"].prices["call"] < 1e-3


def test_that_probe_is_as_cautious_as_it_is_alone(monkeypatch):
    monkeypatch.setattr(run.probes, "readings", lambda _: None)
    monkeypatch.setattr(run, "rescaled", lambda section, _: section)
    found, known = run._probed_models(FORMATS["float32"]), packaged.section("float32").models
    work = {"call": 1.0}
    for name, factor in ("dense", 1), ("numba_bitmask_gemm", CAUTION):
        assert found[name].seconds(work) == pytest.approx(factor * known[name].seconds(work))


def test_the_held_out_error_reflects_the_noise():
    assert fit_models(invented(0), {})["torch_csr"].prices["products"] == pytest.approx(
        4e-9, rel=0.01
    )
    assert held_out_error(invented(0), {}) < 0.01
    assert 0.12 < held_out_error(invented(0.2), {}) < 0.3


def test_our_kernels_share_the_price_of_a_call_and_the_libraries_do_not():
    calls = {
        "numba_bitmask_gemm": 4e-6,
        "numba_bitmask_gemv": 6e-6,
        "dense_simd": 7e-6,
        "dense": 30e-6,
    }

    def race(size):
        work = {"call": 1.0, "products": size}
        return Race([Sample(name, work, calls[name] + size * 1e-9) for name in calls], 1e-4)

    models = fit_models([[race(size)] for size in np.geomspace(1e2, 1e7, 40)], {})
    found = [models[name].prices["call"] for name in calls]
    assert found == pytest.approx([6e-6, 6e-6, 6e-6, 30e-6], rel=0.02)
    assert models["numba_bitmask_gemm"].prices["products"] == pytest.approx(1e-9, rel=0.1)


@pytest.mark.filterwarnings("ignore:the machine was busy")
@pytest.mark.slow
def test_int8_is_calibrated_by_default(own_profile, brief):
    sections = {each.dtype: each for each in sk.calibrate(effort="quick").sections}
    assert list(sections) == ["float32", "bfloat16", "float16", "int8"]
    assert set(INT8_BACKENDS) <= set(sections["int8"].models)
    packed = sk.prepare(pruned((64, 64), 0.9).bfloat16(), quantize="int8")
    assert packed.plan(1).reason.endswith("(calibrated)")
