"""What was written against a release, or stored with one, still works."""

import json
import pickle
import re
from pathlib import Path

import pytest
import safetensors
import torch
from safetensors.torch import load_file

import sparsekit as sk
from sparsekit import migrations
from sparsekit.planning import store

from ..helpers import run_python
from . import subjects, surface

RELEASES = sorted(path.parent for path in Path(__file__).parent.glob("*/surface.json"))
pytestmark = pytest.mark.parametrize("release", RELEASES, ids=lambda folder: folder.name)


def recorded(release, part):
    return json.loads((release / "surface.json").read_text())[part]


def stored_sections(release):
    """Those of its profile, in which every backend that still exists has today's name."""
    sections = json.loads((release / "profile.json").read_text())["sections"]
    renamed = [migrations.renamed(each) for each in sections]
    for old, new in zip(sections, renamed, strict=True):
        assert list(old["models"].values()) == list(new["models"].values())
        names = {name for name in new["models"] if name.startswith("numba_")}
        assert names <= {*sk.backend_names(), "numba_spread", "numba_csr_matmul"}
    return renamed


def assert_same_state(model, expected):
    torch.testing.assert_close(
        dict(model.state_dict()), dict(expected.state_dict()), rtol=0, atol=0
    )
    assert model.steps.tolist() == [4, 5]
    assert model[2].weight is model[0].weight
    assert torch.equal(model(subjects.inputs()), expected(subjects.inputs()))


def test_a_compact_checkpoint_loads(release):
    empty = subjects.stock_model().to("meta")
    empty[2].weight = empty[0].weight
    loaded = sk.load(empty, release / "compact.safetensors", backend="numba")
    assert_same_state(loaded, subjects.stock_model())


def test_a_pickled_model_keeps_its_values_classes_and_options(release):
    model, stock = torch.load(release / "model.pt", weights_only=False), subjects.stock_model()
    assert_same_state(model, stock)
    assert all(isinstance(ours, type(theirs)) for ours, theirs in zip(model, stock, strict=True))
    assert [layer.weight.requires_grad for layer in model] == [True, False, True, True]
    assert model[0].weight.note == "set by the user"
    model(subjects.inputs()).sum().backward()
    for layer in (model[0], model[3]):
        assert layer.weight.grad.any()
        assert not layer.weight.grad[layer.weight == 0].any()  # keep_pattern
    assert [plan["rows"] for plan in sk.explain(model[0]).to_dict()["plans"]] == [2, 40]
    again = sk.convert(pickle.loads(pickle.dumps(model)))
    assert [layer.plan(2).backend for layer in (*model, *again)] == ["numba_bitmask_gemm"] * 8
    assert_same_state(sk.restore(again), stock)


def test_pickled_prepared_weights_keep_their_values_and_options(release):
    found = pickle.loads((release / "prepared.pickle").read_bytes())
    fresh = subjects.prepared_weights()
    if release.name == "0.1.0":  # whose sparse pickles do not say that the weight arrived dense
        fresh[1] = sk.prepare(fresh[1].to_dense().to_sparse(), backend=fresh[1].plan(1).backend)
    for old, new in zip(found, fresh, strict=True):
        x = subjects.inputs().to(new.dtype)
        assert torch.equal(old.to_dense(), new.to_dense())
        assert torch.equal(sk.linear(x, old), sk.linear(x, new))
        plans = [sk.explain(each).to_dict()["plans"] for each in (old, new)]
        chosen = [[(plan["rows"], plan["reason"]) for plan in each] for each in plans]
        assert chosen[0] == chosen[1]


def test_what_came_with_0_2_opens_whole(release):
    if release.name == "0.1.0":
        pytest.skip("it had no int8, convolutions or compact format 2")
    with safetensors.safe_open(release / "model.safetensors", "pt") as file:
        assert json.loads(file.metadata()["sparsekit"])["version"] == 2
    expected, x = subjects.rounded_model(), subjects.inputs()[:, :18].reshape(3, 2, 3, 3)
    loaded = sk.load(subjects.stock_convolutions().to("meta"), release / "model.safetensors")
    for model in (loaded, torch.load(release / "rounded.pt", weights_only=False)):
        assert ["int8" in model[i].plan(3).backend for i in (2, 3)] == [True, True]
        torch.testing.assert_close(model(x), expected(x))
        torch.testing.assert_close(model.state_dict(), expected.state_dict(), rtol=0, atol=0)
    found = pickle.loads((release / "matrices.pickle").read_bytes())
    for old, new in zip(found, subjects.prepared_matrices(), strict=True):
        assert torch.equal(old.to_dense(), new.to_dense())
        assert (old.structure, old.plan(3)) == (new.structure, new.plan(3))


def test_what_came_with_0_3_opens_whole(release):
    if not (release / "frozen.pt").exists():
        pytest.skip("it had no frozen models, graph layers or stored zeros")
    x, frozen = subjects.inputs(), torch.load(release / "frozen.pt", weights_only=False)
    images = x[:, :18].reshape(3, 2, 3, 3)
    torch.testing.assert_close(frozen(images), subjects.frozen_model()(images))
    assert "int8', frozen" in repr(frozen)
    found = pickle.loads((release / "listed.pickle").read_bytes())
    for old, new in zip(found, subjects.listed_matrices(), strict=True):
        assert torch.equal(old.to_dense(), new.to_dense())
    values = torch.ones(int(subjects.weight(16, 24).count_nonzero()))
    assert torch.equal(found[0].with_values(values).to_dense(), subjects.weight(16, 24).ne(0) * 1.0)
    expected, edges = subjects.graph_layer(), torch.tensor([[0, 1, 2], [1, 1, 0]])
    layer = torch.load(release / "graph.pt", weights_only=False)
    assert type(layer) is type(expected)
    torch.testing.assert_close(layer(x, edges), expected(x, edges))


def test_pickled_results_open(release):
    plan, structure, profile, *reports = pickle.loads((release / "results.pickle").read_bytes())
    assert (type(plan), plan.backend) == (sk.Plan, "numba_bitmask_gemm")
    assert structure == sk.analyze(subjects.weight(16, 24))
    assert profile.to_dict()["sections"] == stored_sections(release)
    assert all("F.linear" in str(each) or "stock" in str(each) for each in reports)
    name = "numba_walk" if release.name < "0.3" else "numba_bitmask_gemm"
    assert all(name in json.dumps(each.to_dict()) for each in reports)


@pytest.mark.parametrize("name", ["model.pt", "prepared.pickle", "results.pickle"])
@pytest.mark.slow
def test_a_pickle_opens_before_sparsekit_is_imported(release, name):
    load = "torch.load(file, weights_only=False)" if name.endswith(".pt") else "pickle.load(file)"
    run_python(f"""
        import pickle, torch
        with open({str(release / name)!r}, "rb") as file:
            assert len({load}) > 1
    """)


@pytest.mark.filterwarnings("ignore:.*no current prices")  # for backends that came later
def test_a_profile_is_used_on_the_machine_that_made_it(release, monkeypatch):
    document = json.loads((release / "profile.json").read_text())
    monkeypatch.setattr(store, "this_machine", lambda: document["machine"])
    monkeypatch.setattr(torch, "get_num_threads", lambda: document["sections"][0]["threads"])
    monkeypatch.setenv("SPARSEKIT_PROFILE", str(release / "profile.json"))
    assert store.current().to_dict()["sections"] == stored_sections(release)
    assert sk.prepare(torch.eye(64), backend="dense").plan(1).reason.endswith("(calibrated)")


def test_every_call_still_binds(release):
    now = surface.signatures()
    for name, before in recorded(release, "signatures").items():
        in_order = [each for each in before if "POSITIONAL" in each[1]]
        assert now[name][: len(in_order)] == in_order, name
        assert [each for each in before if each not in now[name]] == [], name
        new = [each for each in now[name] if each not in before and each[1] != "VAR_KEYWORD"]
        assert [each for each in new if each[2] is None] == [], name


def test_no_name_flag_or_backend_is_gone(release):
    assert set(recorded(release, "attributes")) <= set(surface.attributes())
    assert set(recorded(release, "flags")) <= set(surface.flags())
    for name in recorded(release, "backends"):
        if name.startswith("numba_") and name not in sk.backend_names():  # as the docs allow
            with pytest.raises(sk.SparsekitError, match="Did you mean") as error:
                sk.prepare(torch.eye(4), backend=name)
            name = re.search(r"mean '(\w+)'", str(error.value))[1]
        try:
            sk.prepare(torch.eye(4), backend=name, quantize="int8" if "int8" in name else None)
        except sk.UnsupportedError as refusal:
            assert re.search("needs|oneDNN|ordinary windows are wider|sparse matrix", str(refusal))


@pytest.mark.filterwarnings("ignore:the machine was busy")
@pytest.mark.slow
def test_no_json_key_is_gone(release, tmp_path, brief):
    now = surface.json_keys(release / "compact.safetensors", tmp_path)
    assert sorted(set(recorded(release, "json_keys")) - set(now)) == []


@pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::sparsekit.SparsekitWarning")
# `torch.load` also checks the sparse tensors that `pickle.loads` made, and torch 2.16 says so.
@pytest.mark.filterwarnings("ignore:Validating sparse tensor invariants")
def test_a_folder_loads_with_the_very_same_codes(release, tmp_path):
    if not (release / "pretrained").exists():
        pytest.skip("that release wrote no folders")
    model, ids = sk.from_pretrained(release / "pretrained"), torch.arange(12)[None]
    torch.testing.assert_close(model(ids).logits, subjects.mixture()(ids).logits)
    sk.save_pretrained(model, tmp_path)
    old, new = (
        load_file(each / "sparsekit.safetensors") for each in (release / "pretrained", tmp_path)
    )
    codes = {name: old[name] for name in old if name.partition(":")[0] + ":scales" in old}
    assert "lm_head.weight:scales" in codes
    torch.testing.assert_close({name: new[name] for name in codes}, codes, atol=0, rtol=0)


def test_a_pickle_that_forced_a_deleted_kernel_gets_its_successor(release):
    stored = (release / "prepared.pickle").read_bytes()
    function, (values, options, *rest) = pickle.loads(stored)[0].__reduce__()
    revived = function(values, options | {"backend": "numba_spread"}, *rest)
    assert revived.plan(9).backend == "numba_bitmask_gemv"
