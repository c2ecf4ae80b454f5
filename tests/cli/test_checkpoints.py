"""`sparsekit explain` and `sparsekit compress`."""

import json
import sys

import pytest
import torch
from safetensors.torch import load_file, save_file
from torch import nn

import sparsekit as sk
from sparsekit.host.timing import Timer, Timing
from sparsekit.weights.synthetic import pruned

from ..helpers import assert_sparse, mlp, run_python

HOSTILE = "\x1b[2J$\\frac{$\n"


@pytest.fixture
def explain(command, tmp_path):
    def call(tensors, line=""):
        save_file(tensors, tmp_path / "model.safetensors")
        status, out, err = command("explain", tmp_path, *line.split())
        assert (status, err) == (0, "")
        assert "--json" in line or max(map(len, out.splitlines())) <= 100
        return json.loads(out) if "--json" in line else " ".join(out.split())

    return call


def test_a_file_is_explained_as_its_model_is(tmp_path):
    model = nn.ModuleDict({"embedding": nn.Embedding(99, 256), "mlp": mlp()})
    model["conv"], model["attention"] = nn.Conv1d(4, 4, 3), nn.MultiheadAttention(8, 2)
    model["head"] = nn.Linear(256, 99, bias=False)
    model.head.weight, model.mlp[4].weight = model.embedding.weight, model.mlp[0].weight
    torch.save(model.state_dict(), tmp_path / "model.pt")
    sk.save(model, tmp_path / "model.safetensors")
    options = {"rows": [1, 50], "exclude": "mlp.2", "memory_budget": 0.5}
    live = sk.explain(model, **options).to_dict()
    for name, call in [("model.pt", "convert(model,"), ("model.safetensors", "load(model, '")]:
        facts = sk.explain(tmp_path / name, **options).to_dict()
        assert facts["totals"] == [pytest.approx(total) for total in live["totals"]]
        assert (facts["left_out"], facts["nbytes"]) == (live["left_out"], live["nbytes"])
        outcomes = [
            sorted((each["name"], each["uses"], each["reason"] or "") for each in report["layers"])
            for report in (facts, live)
        ]
        assert outcomes[0] == outcomes[1]
        assert call in facts["code"]
        assert facts["code"].endswith("rows=[1, 50], memory_budget=0.5, exclude=['mlp.2'])")


@pytest.mark.parametrize("name", ["llama", "bert", "gpt2", "t5"])
@pytest.mark.slow
def test_a_hugging_face_folder_has_the_layers_that_its_model_has(name, tmp_path):
    pytest.importorskip("transformers")
    from ..nn.layers.test_transformers import twins

    (model := twins(name)[0]).save_pretrained(tmp_path, max_shard_size="20kB")
    found, live = (
        sorted(
            (each["shape"], each["nnz"] * ("tied" not in (each["reason"] or ""))) for each in layers
        )
        for layers in (sk.explain(subject).to_dict()["layers"] for subject in (tmp_path, model))
    )
    assert found == live


@pytest.mark.parametrize(
    ("name", "is_linear"),
    [
        ("token_embedding_table.weight", False),
        ("emb_l.0.weight", False),
        ("lstm.weight_ih_l0", False),
        ("mlp.experts.3.w1.weight", False),
        ("mlp.shared_expert.up.weight", True),
        ("embed_out.weight", True),
        ("embeddings_project.weight", True),
    ],
)
def test_what_is_a_linear_layer_is_told_from_its_name(explain, tmp_path, name, is_linear):
    (tmp_path / "config.json").write_text('{"model_type": "any"}')
    facts = explain({name: FULL, "norm.weight": torch.ones(3)}, "--json")
    assert (len(facts["layers"]), len(facts["left_out"])) == (is_linear, not is_linear)


@pytest.mark.slow
def test_the_code_that_a_report_gives_runs(tmp_path):
    pytest.importorskip("transformers")
    from ..nn.layers.test_transformers import twins

    sk.save_pretrained(twins("llama")[0], tmp_path / "llama")
    (tmp_path / "own").mkdir()
    sk.save(mlp(), tmp_path / "own" / "a.safetensors")
    for source in ("llama", "own", "own/a.safetensors"):
        facts = sk.explain(tmp_path / source).to_dict()
        for code in (facts["code"], facts["int8_code"]):
            exec(code, names := {"sparsekit": sk, "model": mlp(0)})
            assert any(isinstance(each, sk.SparseLinear) for each in names["model"].modules())


def test_a_tied_output_layer_is_counted_or_warned_of(tmp_path):
    save_file(
        {"embed_tokens.weight": FULL, "a.weight": CROWDED}, path := tmp_path / "a.safetensors"
    )
    assert "If an output layer is tied" in sk.explain(path).to_dict()["notes"][0]
    (tmp_path / "config.json").write_text('{"architectures": ["LlamaForCausalLM"]}')
    assert [each["name"] for each in sk.explain(path).to_dict()["layers"]] == ["a", "lm_head"]


def test_an_unpruned_layer_that_takes_the_time_is_named(explain):
    state = {"a.weight": pruned((64, 64), 0.95), "big.weight": pruned((4096, 1024), 0)}
    assert "the time goes to layers such as big, which has 0.0% zeros" in explain(state)


def test_the_verdict_comes_first(explain):
    out = explain(mlp().state_dict(), "--rows 1 64")
    assert out.startswith("Convert this model: its linear layers should run at")
    assert "To convert: model = sparsekit.convert(model, rows=[1, 64])" in out
    assert "* (3) 256x256 95" in out


FULL = pruned((512, 512), 0)
CROWDED = pruned((512, 512), 0.5, "2:4")
CROWDED[0] = 1


@pytest.mark.parametrize(
    ("tensors", "note"),
    [
        ({"a.weight": FULL}, None),
        ({"a.weight": FULL, "a.weight_mask": FULL > 0}, "saved but not applied in 'a.weight'"),
        ({"a.weight_orig": FULL, "a.weight_mask": FULL > 0}, "not applied (1) are applied here"),
        ({"a.weight": FULL * (1e-8 + (FULL > 0))}, "tiny but not zero in 'a.weight'"),
        ({"a.weight": CROWDED}, "almost 2:4 in 'a.weight'"),
        ({"a.parametrizations.weight.original": FULL, "a.bias": FULL[0] + 0}, "squash_mask"),
        ({"a.weight": FULL * (FULL > 0), "a.weight_mask": FULL > 0}, None),
        ({"a.weight": pruned((512, 512), 0.5, "2:4")}, None),
    ],
)
@pytest.mark.slow
def test_the_usual_mistakes_are_spotted(explain, tensors, note):
    notes = explain(tensors, "--json")["notes"]
    assert [note in each for each in notes] == [True] if note else notes == []
    assert all(each in explain(tensors) for each in notes)


def test_asking_before_pruning(explain):
    state = {"a.weight": pruned((2048, 1024), 0)}
    assert explain(state, "--rows 256").startswith("This model is not pruned, so try int8")
    for sparsity, weight in [
        ("0.9", pruned((2048, 1024), 0.9)),
        ("2:4", pruned((2048, 1024), 0.5, "2:4")),
    ]:
        supposed = explain(state, f"--json --dtype bf16 --if-sparsity {sparsity}")
        real = explain({"a.weight": weight.bfloat16()}, "--json")
        assert supposed["nbytes"] == pytest.approx(real["nbytes"], rel=0.01)
        for ours, theirs in zip(supposed["totals"], real["totals"], strict=True):
            assert ours == pytest.approx(theirs, rel=0.02)
        assert "supposes" in supposed["notes"][0]


@pytest.mark.parametrize("line", ["", "--if-sparsity 0.9"])
def test_measuring_times_like_layers_once(explain, monkeypatch, line):
    races = []

    def race(self, calls, cold=None):
        races.append(torch.get_num_threads())
        return {name: Timing(3.0 if name == "dense" else 1.0, 0.01) for name in calls}

    monkeypatch.setattr(Timer, "race", race)
    state, threads = (
        {f"blocks.{i}.weight": pruned((64, 64), 0.9) for i in range(3)},
        torch.get_num_threads(),
    )
    try:
        facts = explain(state, f"--json --measure --rows 8 --threads 3 {line}")
    finally:
        torch.set_num_threads(threads)
    assert (races, facts["totals"][0]["speedup"]) == ([3], 3.0)


@pytest.mark.slow
def test_names_stay_text_in_the_report_in_errors_and_in_the_plot(explain, command, tmp_path):
    pytest.importorskip("matplotlib")
    state = {f"{HOSTILE}.weight": CROWDED, "b.weight": FULL}
    out = explain(state, f"--plot {tmp_path / 'p.png'}")
    assert ("\x1b" in out, "\\x1b[2J$\\frac{$\\n" in out) == (False, True)
    assert (tmp_path / "p.png").read_bytes().startswith(b"\x89PNG")
    status, _, err = command("explain", tmp_path / HOSTILE)
    assert (status, "\x1b" in err, err.count("\n")) == (2, False, 1)


def test_a_huge_sparse_matrix_is_never_made_dense(command, tmp_path):
    path, compact = tmp_path / "a.mtx", tmp_path / "a.safetensors"
    path.write_text("%%MatrixMarket matrix coordinate real general\n900000 900000 1\n7 9 2.5\n")
    status, out, _ = command("explain --json", path)
    assert (status, json.loads(out)["nbytes"] < 1e7) == (0, True)
    assert "sparsekit.prepare(weight)" in json.loads(out)["code"]
    assert command("compress", path, compact)[0] == 0
    torch.testing.assert_close(dict(sk.read_weights(compact)), dict(sk.read_weights(path)))
    status, _, err = command("compress --expand", compact, tmp_path / "b.safetensors")
    assert (status, "more than this machine has" in err) == (2, True)


@pytest.mark.skipif(sys.platform != "linux", reason="it reads /proc")
@pytest.mark.slow
def test_memory_stays_within_three_of_the_largest_tensor(tmp_path):
    weight = pruned((2048, 1024), 0.5)
    save_file({"0.weight": weight[:64].clone()}, tmp_path / "small.safetensors")
    save_file({f"{i}.weight": weight.clone() for i in range(16)}, tmp_path / "large.safetensors")
    run_python(f"""
        import re, sparsekit as sk
        def peak():
            return int(re.search(r"VmHWM:\\s*(\\d+)", open("/proc/self/status").read())[1]) << 10
        sk.explain({str(tmp_path / "small.safetensors")!r})
        before = peak()
        sk.explain({str(tmp_path / "large.safetensors")!r})
        assert peak() - before <= 3 * {weight.nbytes}
    """)


def test_compress_and_expand_lose_nothing_and_overwrite_nothing_unasked(command, tmp_path):
    model, (source, small, plain) = (
        mlp(),
        (tmp_path / n for n in ["a.pt", "b.safetensors", "c.safetensors"]),
    )
    model[4].weight = model[0].weight
    torch.save({"epoch": 1, "state_dict": model.state_dict()}, source)
    status, out, _ = command("compress --json", source, small)
    assert (status, json.loads(out)["nbytes"]) == (0, small.stat().st_size)
    assert small.stat().st_size < 0.15 * source.stat().st_size
    assert "Wrote 6 tensors" in command("compress --expand", small, plain)[1]
    loaded = sk.load(mlp().to("meta"), small)
    assert_sparse(loaded, 3)
    for state in (load_file(plain), loaded.state_dict()):
        torch.testing.assert_close(dict(state), dict(model.state_dict()), rtol=0, atol=0)
    before = plain.read_bytes()
    for line in ("compress", "compress --expand"):
        status, _, err = command(line, small, plain)
        assert (status, "--force" in err, plain.read_bytes() == before) == (2, True, True)
    assert command("compress --force", plain, plain)[0] == 0
    assert plain.stat().st_size < len(before)
    assert command("compress", source, tmp_path / "d.pt")[0] == 2
