"""`sparsekit prune`."""

import importlib.util
import json
import random

import pytest
import torch

import sparsekit as sk
from sparsekit.cli import pruning
from sparsekit.host import timing
from sparsekit.integrations.transformers import pairs, passages
from sparsekit.report.compare import comparison

from ..helpers import converted_names
from ..nn.layers.test_transformers import MODELS, SIZES, transformers

pytestmark = [
    pytest.mark.usefixtures("fixed_prices"),
    pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::FutureWarning"),
    pytest.mark.filterwarnings("ignore:.*(always zero|fewer rows)"),
]
WORDS = [f"w{i}" for i in range(90)]
TEXT = " ".join(random.Random(0).choices(WORDS, k=1200))


def tokenizer():
    special = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]"]
    return transformers.BertTokenizer({word: i for i, word in enumerate(special + WORDS)})


@pytest.fixture
def prune(command, tmp_path, monkeypatch):
    """Run the command on a tiny model. `seconds` sets each variant's time."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(timing, "MOST_PASSES", 1)
    (tmp_path / "text.txt").write_text(TEXT)

    def call(line, name="llama", seconds=None):
        if not (tmp_path / name).exists():
            config = transformers.BertConfig(**SIZES, intermediate_size=48, initializer_range=0.2)
            config.num_labels = 1 if name == "reranker" else 2
            is_bare = name == "encoder"
            kind = transformers.BertModel if is_bare else transformers.BertForSequenceClassification
            encoder = kind(config)
            (MODELS[name][0](transformers) if name in MODELS else encoder).save_pretrained(name)
            tokenizer().save_pretrained(name)
        if seconds:
            monkeypatch.setattr(comparison, "seconds_for_a_batch", lambda *_: seconds)
        data = [] if "--pairs" in line else ["--text", "text.txt"]
        status, out, err = command("prune", name, *line.split(), *data)
        if status:
            return err
        assert "--json" in line or max(map(len, out.splitlines())) <= 100
        return json.loads(out) if "--json" in line else " ".join(out.split())

    return call


@pytest.mark.parametrize(
    ("name", "measure"),
    [("llama", "kl_divergence"), ("t5", "kl_divergence"), ("encoder", "cosine")],
)
@pytest.mark.slow
def test_one_sparsity_is_measured_and_written_with_its_tokenizer(prune, name, measure):
    facts = prune("out --sparsity 0.5 --quantize int8 --json", name)
    losses = {each["name"]: each["loss"] for each in facts["variants"]}
    assert list(losses) == ["dense", "dense, converted", "dense int8", "50% zeros, int8"]
    assert losses["dense"] == 0 < losses["dense int8"] < losses["50% zeros, int8"]
    assert (facts["loss_measure"], facts["chosen"]) == (measure, "50% zeros, int8")
    assert (facts["variants"][0]["decoding_speedup"] is None) == (name != "llama")
    model = sk.from_pretrained("out")
    layer = model.get_submodule(converted_names(model)[0])
    assert "int8" in layer.plan(1).backend
    assert sk.analyze(layer.weight).sparsity == pytest.approx(0.5, abs=0.02)
    assert transformers.AutoTokenizer.from_pretrained("out")("w1").input_ids == [2, 6, 3]


@pytest.mark.slow
def test_it_writes_the_fastest_within_the_limit(prune):
    line, seconds = "--sparsity 0.3 0.6 0.9 --json", [9, 8, 7, 6, 5, 4]
    facts = prune(line, seconds=seconds)
    assert (facts["chosen"], facts["path"]) == (None, None)
    limit = facts["variants"][4]["loss"] * 1.01
    assert prune(f"out {line} --max-loss {limit}")["chosen"] == "60% zeros"
    weight = sk.from_pretrained("out", backend="numba").model.layers[0].mlp.up_proj.weight
    assert sk.analyze(weight).sparsity == pytest.approx(0.6, abs=0.001)


@pytest.mark.slow
def test_it_says_plainly_when_not_to_prune(prune):
    out = prune("out --sparsity 0.5 --max-loss 100", seconds=[9, 8, 3, 6])
    assert "Do not prune: the fastest within a loss of 100 is dense int8, with 3.00x" in out
    assert "No labels were used" in out
    assert "Do not prune: the fastest within a loss of 0 is dense, converted" in prune(
        "--sparsity 0.5 --max-loss 0"
    )
    assert "Not pruning is better here: dense int8 is faster" in prune("--sparsity 2:4")


@pytest.mark.slow
def test_a_gain_within_the_timings_noise_buys_no_loss(prune):
    line = "--sparsity 0.5 --max-loss 100 --json"
    assert prune(line, seconds=[9, 8, 3.1, 3])["chosen"] == "dense int8"
    assert prune(line, seconds=[9, 8, 3.3, 3])["chosen"] == "50% zeros"


@pytest.mark.slow
def test_a_pipeline_serves_what_it_wrote(prune):
    prune("out --sparsity 0.5 --quantize int8", "gpt2")
    pipeline = transformers.pipeline("text-generation", sk.from_pretrained("out"), tokenizer="out")
    (result,) = pipeline("w1 w2", min_new_tokens=3, max_new_tokens=3, return_tensors=True)
    assert len(result["generated_token_ids"]) >= 2 + 3


@pytest.mark.slow
def test_the_files_of_sentence_transformers_go_along(prune, tmp_path):
    prune("--sparsity 0.5", "encoder")
    modules = [{"path": ""}, {"path": "1_Pooling"}, {"path": "2_Dense"}, {"path": "3_Normalize"}]
    files = {"modules.json": json.dumps(modules), "sentence_bert_config.json": "{}"}
    files |= {"1_Pooling/config.json": "{}", "2_Dense/model.safetensors": "weights"}
    for name, text in (files | {"onnx/model.onnx": "dense"}).items():
        (tmp_path / "encoder" / name).parent.mkdir(exist_ok=True)
        (tmp_path / "encoder" / name).write_text(text)
    prune("out --sparsity 0.5", "encoder")
    assert {name: (tmp_path / "out" / name).read_text() for name in files} == files
    assert not (tmp_path / "out" / "onnx").exists()
    prune("out --sparsity 0.5 --force", "llama")
    assert not (tmp_path / "out" / "modules.json").exists()


def test_it_prunes_by_one_half_and_judges_on_the_other():
    model, choose = MODELS["bert"][0](transformers), random.Random(0).choices
    text = " ".join(choose(WORDS[10:20], k=5000) + choose(WORDS[20:30], k=5000))
    parts = passages.passages_of(text, tokenizer(), model, 1000)
    seen = [torch.cat([batch["input_ids"] for batch in part]) for part in parts]
    assert [each.unique().tolist()[2:] for each in seen] == [[*range(15, 25)], [*range(25, 35)]]
    assert [each.shape for each in seen] == [(4, 256), (8, 256)]
    model.config.max_position_embeddings = -1  # as XLNet has it
    assert (
        passages.passages_of(text, tokenizer(), model, 1000).judging[0]["input_ids"].numel() == 256
    )


@pytest.mark.slow
def test_nothing_is_overwritten_unasked(prune, tmp_path, monkeypatch):
    prune("out --sparsity 0.5")
    (tmp_path / "out" / "notes.txt").write_text("mine")
    before = (tmp_path / "out" / "sparsekit.safetensors").read_bytes()
    with monkeypatch.context() as patch:
        patch.delattr(pruning, "dense_model")  # each is refused before any work
        assert "is not empty" in prune("out --sparsity 0.7")
        assert "has other weights" in prune("llama --sparsity 0.7 --force")
        assert "it is a file" in prune("text.txt --sparsity 0.7 --force")
        assert "needs --max-loss" in prune("new --sparsity 0.5 0.7")
        assert "below 1" in prune("--sparsity 1")
    assert (tmp_path / "out" / "sparsekit.safetensors").read_bytes() == before
    prune("out --sparsity 0.7 --force")
    assert (tmp_path / "out" / "sparsekit.safetensors").read_bytes() != before
    assert (tmp_path / "out" / "notes.txt").read_text() == "mine"


@pytest.mark.skipif(not importlib.util.find_spec("matplotlib"), reason="needs matplotlib")
@pytest.mark.slow
def test_a_plot_is_drawn_once(prune, tmp_path):
    prune("--sparsity 0.5 --max-loss 1 --plot")
    assert (tmp_path / "tradeoff.png").read_bytes().startswith(b"\x89PNG")
    assert "add --force" in prune("--sparsity 0.5 --plot")


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (TEXT.encode("utf-16"), "not UTF-8"),
        (TEXT.encode("utf-16-le"), "null bytes"),
        ("café".encode("cp1252"), "not UTF-8"),
        (b" \n", "it is empty"),
        (b"w1 w2 w3", "give some thousands of words"),
        (" ".join(WORDS * 40).encode(), "cannot tell a good model from a broken one"),
    ],
    ids=["utf-16", "utf-16-le", "cp1252", "empty", "short", "repeated"],
)
def test_a_text_that_cannot_be_used_names_the_cause(prune, tmp_path, content, message):
    (tmp_path / "text.txt").write_bytes(content)
    assert message in prune("out --sparsity 0.5")
    assert not (tmp_path / "out").exists()


def test_a_text_from_windows_reads_as_a_clean_one(tmp_path):
    (path := tmp_path / "text.txt").write_bytes("café\r\nw1".encode("utf-8-sig"))
    assert passages.read_text(path) == "café\nw1"


def test_a_model_that_takes_no_text_or_has_no_tokenizer_is_refused(prune, tmp_path):
    transformers.ViTModel(transformers.ViTConfig(**SIZES)).save_pretrained("vit")
    assert "ViTModel takes no text" in prune("--sparsity 0.5", "vit")
    MODELS["bert"][0](transformers).save_pretrained("bare")
    assert "tokenizer" in prune("--sparsity 0.5", "bare")


@pytest.mark.parametrize("name", ["reranker", "classifier"])
@pytest.mark.slow
def test_scores_are_judged_by_their_ranks_too(prune, name):
    facts = prune("out --sparsity 0.9 --max-loss 0.01 --json", name, seconds=[9, 8, 7, 1])
    pruned = facts["variants"][-1]
    assert facts["data"] == ("made pairs" if name == "reranker" else "text")
    assert facts["chosen"].startswith("dense") and pruned["rank_correlation"] < 0.9
    assert pruned["loss"] == max(pruned["variance_lost"], 1 - pruned["rank_correlation"])
    assert "1 - rank corr." in prune("--sparsity 0.9", name)


@pytest.mark.slow
def test_a_model_whose_output_never_varies_is_not_written(prune, tmp_path):
    prune("--sparsity 0.5", "classifier")
    model = transformers.BertForSequenceClassification.from_pretrained("classifier")
    model.classifier.weight.data.zero_()
    model.classifier.bias.data = torch.tensor([1.0, -1.0])
    model.save_pretrained("constant")
    tokenizer().save_pretrained("constant")
    assert "cannot tell a good model from a broken one" in prune("out --sparsity 0.5", "constant")
    assert not (tmp_path / "out").exists()


@pytest.mark.slow
def test_pairs_are_split_by_query_and_each_query_is_judged_by_itself(prune, tmp_path):
    choose = random.Random(0).choices
    lines = [f"w{q}\t{' '.join(choose(WORDS[20:], k=5 + i))}" for i in range(10) for q in range(6)]
    (tmp_path / "pairs.tsv").write_text("\n".join(lines))
    assert prune("--pairs pairs.tsv --sparsity 0.5 --json", "reranker")["data"] == "pairs"
    model = transformers.AutoModel.from_pretrained("reranker")
    parts = pairs.passages_of(pairs.read_pairs(tmp_path / "pairs.tsv"), tokenizer(), model, 4096)
    queries = [[set(batch["input_ids"][:, 1].tolist()) for batch in part] for part in parts]
    assert (set().union(*queries[0]), queries[1]) == ({5, 6, 7}, [{8}, {9}, {10}])
    assert parts.judging[0]["token_type_ids"].any()
    (tmp_path / "pairs.tsv").write_text("\n".join(lines[:6] * 50))
    assert "too few different pairs" in prune("--pairs pairs.tsv --sparsity 0.5", "reranker")


def test_pairs_read_as_people_save_them(tmp_path):
    saved = '"say ""a"""\t"b" is c\t\r\n\r\n\t\r\n d \te\r\n'
    (path := tmp_path / "pairs.tsv").write_bytes(saved.encode("utf-8-sig"))
    assert pairs.read_pairs(path) == [('say "a"', '"b" is c'), ("d", "e")]
    for wrong in ("a,b", "a\tb\t1", "\tb"):
        path.write_text(f"a\tb\n{wrong}")
        with pytest.raises(sk.SparsekitError, match="line 2 is not two texts with a tab"):
            pairs.read_pairs(path)
