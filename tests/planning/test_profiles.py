import dataclasses
import json
import os
import platform

import pytest
import torch

import sparsekit as sk
from sparsekit.backends.registry import BACKENDS
from sparsekit.errors import SparsekitWarning
from sparsekit.kernels.cpu.jit.target import host_target
from sparsekit.planning import packaged, prices, store
from sparsekit.planning.cost_model import Model
from sparsekit.planning.profiles import Profile, Section, decode, encode, this_machine
from sparsekit.weights.synthetic import pruned

from ..helpers import CPU_BACKENDS, problem

WEIGHT = pruned((512, 512), 0.9)
FREE = {k: 0.0 for model in packaged.section("float32").models.values() for k in model.prices}


def favouring(winner, dtype="float32", threads=None):
    models = {
        name: Model(FREE | {"call": 1e-6 if name == winner else 1.0}, 0.05, backend.revision)
        for name, backend in BACKENDS.items()
    }
    control = packaged.section("float32").control
    section = Section("cpu", dtype, threads or torch.get_num_threads(), control, models, 0.05)
    return Profile(this_machine(), (section,))


def plan(weight=WEIGHT):
    return sk.prepare(weight, rows=8).plan(8)


def test_without_a_profile_the_defaults_are_used_and_named():
    assert "not calibrated" in plan().reason
    assert "Not calibrated" in str(sk.explain(WEIGHT))


def test_a_stored_profile_decides_at_once(own_profile):
    for winner in ("torch_csr", "numba_bitmask_gemm"):
        store.save(favouring(winner), own_profile)
        assert (plan().backend, plan().seconds) == (winner, 1e-6)
    assert plan().reason.endswith("(calibrated)")
    assert "Not calibrated" not in str(sk.explain(WEIGHT))


def test_another_thread_count_or_dtype_is_estimated(own_profile):
    store.save(favouring("torch_csr", threads=77), own_profile)
    assert plan().backend == "torch_csr"
    for weight in (WEIGHT, WEIGHT.half()):
        assert "estimated" in plan(weight).reason
        assert "Estimated" in str(sk.explain(weight))


def test_saving_keeps_the_other_sections(own_profile):
    for profile in (favouring("dense"), favouring("dense", "float16"), favouring("torch_csr")):
        store.save(profile, own_profile)
    assert [section.dtype for section in store.current().sections] == ["float32", "float16"]
    assert plan().backend == "torch_csr"


def test_an_interrupted_save_leaves_the_old_profile_whole(tmp_path, monkeypatch):
    def interrupt(*_):
        raise KeyboardInterrupt

    path = tmp_path / "profile.json"
    store.save(favouring("dense"), path)
    before = path.read_bytes()
    monkeypatch.setattr(os, "replace", interrupt)
    with pytest.raises(KeyboardInterrupt):
        store.save(favouring("torch_csr"), path)
    assert path.read_bytes() == before
    assert not list(tmp_path.glob("*.partial"))


def edited(change):
    document = favouring("torch_csr").to_dict()
    change(document)
    return json.dumps(document).encode()


def priced(value):
    return edited(lambda d: d["sections"][0]["models"]["dense"]["prices"].update(call=value))


UNUSABLE = {
    "empty": (lambda: b"", "not valid JSON"),
    "truncated": (lambda: encode(favouring("torch_csr"))[:-40], "not valid JSON"),
    "binary": (lambda: b"\xff\xfe\x00\x80\x81", "not valid JSON"),
    "other JSON": (lambda: b"[1]", "not a sparsekit profile"),
    "newer": (lambda: edited(lambda d: d.update(version=99)), "version 99"),
    "another machine": (lambda: edited(lambda d: d["machine"].update(cpu="Z80")), "cpu is 'Z80'"),
    "another torch": (lambda: edited(lambda d: d["machine"].update(torch="0.4")), "torch is '0.4'"),
    "missing field": (lambda: edited(lambda d: d["sections"][0].pop("models")), "'models'"),
    "no threads": (lambda: edited(lambda d: d["sections"][0].update(threads=0)), "'threads' is 0"),
    "negative": (lambda: priced(-1), "'call' is -1"),
    "nan": (lambda: priced(float("nan")), "'call' is nan"),
    "text": (lambda: priced("1"), "'call'"),
    "free": (lambda: priced(0), "no price"),
}


@pytest.mark.parametrize("case", UNUSABLE)
def test_an_unusable_profile_warns_once_but_is_an_error_if_named(case, own_profile, monkeypatch):
    content, cause = UNUSABLE[case]
    own_profile.write_bytes(content())
    with pytest.warns(SparsekitWarning, match=f"{cause}.*sparsekit calibrate") as caught:
        reasons = [plan().reason, plan(WEIGHT.half()).reason]
    assert len(caught) == 1
    assert all("not calibrated" in reason for reason in reasons)
    monkeypatch.setenv("SPARSEKIT_PROFILE", str(own_profile))
    with pytest.raises(sk.SparsekitError, match=f"SPARSEKIT_PROFILE.*{cause}"):
        plan()


def test_a_named_profile_is_used_even_with_the_cache_off(tmp_path, monkeypatch):
    monkeypatch.setenv("SPARSEKIT_PROFILE", str(tmp_path / "fleet.json"))
    with pytest.raises(sk.SparsekitError, match=r"fleet\.json.*cannot be read"):
        plan()
    store.save(favouring("torch_csr"), tmp_path / "fleet.json")
    monkeypatch.setenv("SPARSEKIT_NO_CACHE", "1")
    assert plan().backend == "torch_csr"


@pytest.mark.parametrize(
    "change",
    [
        lambda models: models["numba_bitmask_gemm"].update(revision=0),
        lambda models: models.pop("numba_bitmask_gemm"),
    ],
)
def test_a_changed_or_new_backend_falls_back_alone(own_profile, change):
    def age(document):
        change(models := document["sections"][0]["models"])
        models["numba_retired"] = models["dense"]

    own_profile.write_bytes(edited(age))
    with pytest.warns(SparsekitWarning, match="numba_bitmask_gemm.*sparsekit calibrate") as caught:
        candidates = sk.explain(WEIGHT, rows=8).to_dict()["plans"][0]["candidates"]
    assert len(caught) == 1
    assert [each["backend"] for each in candidates if each["basis"] != "calibrated"] == [
        "numba_bitmask_gemm"
    ]


def test_default_prices_are_put_on_a_calibrated_machines_scale():
    (usual,) = favouring("dense").sections
    slow = dataclasses.replace(usual, control=usual.control * 4)
    call = [
        prices.price(Profile({}, (section,)), "cpu", "float16", 2)
        .models["numba_bitmask_gemm"]
        .prices["products"]
        for section in (usual, slow)
    ]
    assert call[1] == pytest.approx(4 * call[0])


def test_the_format_round_trips_and_names_no_host():
    profile = favouring("dense")
    assert decode(encode(profile)) == profile
    assert platform.node() not in profile.machine.values()


def test_the_packaged_file_is_for_this_hosts_vectors():
    assert decode(packaged.own_file().read_bytes()).machine["vectors"] == host_target().name


@pytest.mark.parametrize("case", [name for name in UNUSABLE if name != "empty"])
def test_saving_over_a_profile_that_cannot_be_used_keeps_a_copy(case, tmp_path):
    content, cause = UNUSABLE[case]
    (path := tmp_path / "profile.json").write_bytes(content())
    with pytest.warns(SparsekitWarning, match=rf"{cause}.*now in .*\.old"):
        store.save(favouring("dense"), path)
    assert [each.read_bytes() for each in tmp_path.glob("*.old")] == [content()]
    assert store.read(path).sections == favouring("dense").sections


@pytest.mark.parametrize("sparsity", [0.7, 0.9])
def test_the_defaults_prefer_our_kernels_to_torch_csr_at_one_row(sparsity):
    large = problem((4096, 4096), sparsity, working_set=1 << 27)
    models = prices.price(None, "cpu", "float32", 2).models
    seconds = {name: models[name].seconds(BACKENDS[name].work(large, 1)) for name in CPU_BACKENDS}
    assert (
        min(seconds["numba_bitmask_gemv"], seconds["numba_lists_gemv_deep"]) < seconds["torch_csr"]
    )
