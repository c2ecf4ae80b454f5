"""The fused experts of transformers' mixtures."""

import copy
import pickle
import warnings

import pytest
import torch
from torch import nn

import sparsekit as sk
from sparsekit.files.rewriting import rewrite
from sparsekit.nn.layers.experts import ExpertLayers
from sparsekit.report.compare.comparison import bytes_of

from ...helpers import converted_names
from .test_transformers import IDS, SIZES, transformers

pytestmark = [
    pytest.mark.usefixtures("fixed_prices"),
    pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::FutureWarning"),
]
ONLY = {"include": "*.experts"}


def mixture(kind="Mixtral", experts=4, sparsity=0.8, width=48, **more):
    """gpt-oss stores its experts as (in, out), with biases, and interleaves gate and up."""
    sizes = SIZES | {"intermediate_size": width, "num_key_value_heads": 2, "head_dim": 8} | more
    config = getattr(transformers, f"{kind}Config")(
        **sizes, num_local_experts=experts, num_experts_per_tok=2, initializer_range=0.2
    )
    model = getattr(transformers, f"{kind}ForCausalLM")(config).eval()
    for name, weight in model.named_parameters():
        if "experts" in name:
            weight.data = 0.2 * torch.randn(weight.shape) * (torch.rand(weight.shape) >= sparsity)
    return model


def experts_of(model):
    return model.model.layers[0].mlp.experts


def assert_same(model, stock, **limits):
    with torch.no_grad():
        for ids in (IDS, IDS[:1, :1]):
            torch.testing.assert_close(model(ids).logits, stock(ids).logits, atol=1e-4, rtol=1e-4)
    torch.testing.assert_close(dict(model.state_dict()), dict(stock.state_dict()), atol=0, rtol=0)


KINDS = pytest.mark.parametrize("kind", ["Mixtral", "GptOss"])


@KINDS
@pytest.mark.parametrize("change", [sk.convert, sk.freeze])
@pytest.mark.slow
def test_each_expert_is_a_layer_until_it_is_restored(kind, change):
    stock = mixture(kind)
    ours = change(copy.deepcopy(stock), backend="numba", **ONLY)
    assert len(converted_names(ours)) == 2 * 2 * 4
    assert ours.config._experts_implementation == stock.config._experts_implementation
    for model in (ours, copy.deepcopy(ours), pickle.loads(pickle.dumps(ours))):
        assert_same(model, stock)
    assert_same(sk.restore(ours), stock)
    named = [
        [(n, type(p), p.requires_grad) for n, p in m.named_parameters()] for m in (ours, stock)
    ]
    assert named[0] == named[1] and experts_of(ours).config is ours.config
    assert repr(ours) == repr(stock) and not experts_of(ours)._load_state_dict_pre_hooks


@pytest.mark.parametrize("has_gate", [True, False])
@pytest.mark.parametrize("is_transposed", [True, False])
def test_every_setting_of_the_interface_is_honoured(has_gate, is_transposed):
    from transformers.integrations.moe import use_experts_implementation

    flags = {"has_gate": has_gate, "is_transposed": is_transposed}

    @use_experts_implementation(**flags, has_bias=True, has_post_expert_norm=True)
    class Experts(nn.Module):
        def __init__(self, config):
            super().__init__()
            self.num_experts, self.act_fn = 3, torch.tanh
            first = ("gate_up_proj", 48, 16) if has_gate else ("up_proj", 24, 16)
            for name, n_out, n_in in [first, ("down_proj", 16, 24)]:
                shape = (3, n_in, n_out) if is_transposed else (3, n_out, n_in)
                setattr(self, name, nn.Parameter(torch.randn(shape)))
                setattr(self, f"{name}_bias", nn.Parameter(torch.randn(3, n_out)))

        def _apply_gate(self, both):
            return both[:, ::2].tanh() * both[:, 1::2]

        def _apply_post_expert_norm(self, y, experts):
            return y / (1 + experts[:, None])

    config = transformers.PreTrainedConfig(experts_implementation="batched_mm")
    stock = Experts(config)
    ours = sk.convert(copy.deepcopy(stock), backend="numba")
    stock._is_expert_parallel = True  # so that index 3 stands for no expert
    given = torch.randn(9, 16), torch.randint(4, (9, 2)), torch.rand(9, 2)
    assert len(converted_names(ours)) == 6
    torch.testing.assert_close(ours(*given), stock(*given), atol=1e-4, rtol=1e-4)
    assert ours(*(each[:0] for each in given)).shape == (0, 16)


@KINDS
def test_int8_is_small_and_close(kind):
    stock = mixture(kind, sparsity=0, width=256, hidden_size=64)  # AVX-512 pads to 64 rows
    ours = sk.convert(copy.deepcopy(stock), quantize="int8", **ONLY)
    assert bytes_of(experts_of(ours).down_proj) < 0.3 * experts_of(stock).down_proj.nbytes
    given = torch.randn(9, 64), torch.randint(4, (9, 2)), torch.rand(9, 2)
    found, expected = (experts_of(each)(*given) for each in (ours, stock))
    assert (found - expected).norm() < 0.04 * expected.norm()


@KINDS
def test_gradients_are_those_of_stock(kind):
    stock = mixture(kind)
    ours = sk.convert(copy.deepcopy(stock), backend="numba", **ONLY)
    for model in (ours, stock):
        model(IDS, labels=IDS).loss.backward()
    grads = [each.weight.grad for each in experts_of(ours).down_proj]
    torch.testing.assert_close(
        torch.stack(grads), experts_of(stock).down_proj.grad, atol=1e-5, rtol=1e-3
    )


def test_load_state_dict_takes_stock_names_and_a_write_to_a_copy_is_refused():
    ours, other = sk.convert(mixture(), backend="numba", **ONLY), mixture()
    ours.load_state_dict(other.state_dict())
    assert_same(ours, other)
    with pytest.raises(sk.SparsekitError, match="copy of converted experts"):
        ours.state_dict()["model.layers.0.mlp.experts.down_proj"].zero_()
    with pytest.raises(sk.SparsekitError, match="frozen"):
        experts_of(sk.freeze(ours, **ONLY)).load_state_dict(experts_of(other).state_dict())


@pytest.mark.slow
def test_experts_that_are_left_stay_the_very_parameters():
    model = mixture()
    before = list(model.parameters())
    sk.explain(model, example=IDS)
    sk.convert(model, backend="numba", include="*.layers.1.mlp.experts.down_proj.[02]")
    assert len(converted_names(model)) == 2 and experts_of(model).down_proj is before[7]
    left = model.model.layers[1].mlp.experts.down_proj[1].weight
    assert left.untyped_storage().nbytes() == left.nbytes  # or all would stay in memory


@KINDS
@pytest.mark.parametrize("quantize", [None, "int8"])
@pytest.mark.slow
def test_every_way_of_saving_them_loads(kind, quantize, tmp_path):
    ours, path = (
        sk.convert(mixture(kind), backend="numba", quantize=quantize),
        tmp_path / "a.safetensors",
    )
    sk.save(ours, path)
    sk.save_pretrained(ours, tmp_path / "compact")
    ours.save_pretrained(tmp_path / "ordinary")
    with torch.device("meta"):
        empty = type(ours)(ours.config).eval()
    loaded = [
        sk.load(each, path, backend="numba") for each in (empty, mixture(kind), copy.deepcopy(ours))
    ]
    loaded += [sk.from_pretrained(tmp_path / "compact", backend="numba")]
    loaded += [sk.from_pretrained(tmp_path / "ordinary", backend="numba", quantize=quantize)]
    for model in loaded:
        assert converted_names(model) == converted_names(ours)
        assert_same(model, ours)
    rewrite(str(path), plain := tmp_path / "plain.safetensors", expand=True, overwrite=False)
    torch.testing.assert_close(
        dict(sk.read_weights(plain)), dict(ours.state_dict()), atol=0, rtol=0
    )


@KINDS
@pytest.mark.slow
def test_they_load_from_and_into_the_fused_form(kind, tmp_path):
    stock, path = mixture(kind), tmp_path / "a.safetensors"
    sk.save(stock, path)
    assert_same(ours := sk.load(mixture(kind), path, backend="numba", **ONLY), stock)
    sk.save_pretrained(ours, tmp_path)
    left = {"backend": "numba", "exclude": "*.experts"}
    for model in (
        sk.from_pretrained(tmp_path, **left),
        sk.load(mixture(kind), tmp_path / "sparsekit.safetensors", **left),
    ):
        assert type(experts_of(model).down_proj) is nn.Parameter
        assert_same(model, stock)


def test_an_example_that_misses_an_expert_does_not_leave_it():
    model = sk.convert(mixture(experts=16), backend="numba", example=IDS[:1, :2], **ONLY)
    assert len(converted_names(model)) == 2 * 2 * 16


@pytest.mark.slow
def test_explain_counts_the_experts_that_a_token_uses():
    few, many = (sk.explain(mixture(experts=n), rows=1, backend="dense").to_dict() for n in (4, 32))
    assert many["totals"][0]["seconds"] == pytest.approx(few["totals"][0]["seconds"], rel=0.2)
    assert many["whole_model"]["covered"] > 0.9
    assert "experts.down_proj.* (64)" in str(sk.explain(mixture(experts=32), quantize="int8"))


@KINDS
@pytest.mark.filterwarnings("ignore:.*(always zero|fewer rows)")
@pytest.mark.slow
def test_pruning_uses_each_expert_s_own_tokens_and_no_padding(kind):
    dense, ids = mixture(kind, sparsity=0), torch.randint(3, 20, (32, 24))
    padded = {"input_ids": nn.functional.pad(ids, (0, 8))}
    padded["attention_mask"] = (padded["input_ids"] > 0).long()
    models = [copy.deepcopy(dense) for _ in range(3)]
    weight = experts_of(models[0]).down_proj
    for model, data in zip(models, [[ids], [padded], None], strict=True):
        sk.prune(model, 0.5, data, method="wanda" if data else "magnitude", **ONLY)
    assert experts_of(models[0]).down_proj is weight
    assert (weight == 0).float().mean((1, 2)).tolist() == [0.5] * 4
    masks = [experts_of(each).down_proj == 0 for each in models]
    assert torch.equal(masks[0], masks[1]) and not torch.equal(masks[0], masks[2])
    by_admm = sk.prune(copy.deepcopy(dense), 0.5, [ids], **ONLY)
    errors = [(each(ids).logits - dense(ids).logits).norm() for each in (by_admm, models[2])]
    assert errors[0] < 0.7 * errors[1]


@pytest.mark.filterwarnings("ignore:.*(always zero|fewer rows|no input but)")
def test_an_expert_that_no_token_reaches_is_pruned_by_magnitude():
    model = mixture(experts=16, sparsity=0)
    with pytest.warns(sk.SparsekitWarning, match="experts.*never called.*by magnitude"):
        sk.prune(model, 0.5, [IDS[:1, :2]], **ONLY)
    assert (experts_of(model).down_proj == 0).float().mean((1, 2)).tolist() == [0.5] * 16


@pytest.mark.slow
@pytest.mark.parametrize("has_grad", [False, True])
def test_they_compile_as_one_graph(has_grad):
    ours = experts_of(sk.convert(mixture("GptOss"), backend="numba", **ONLY))
    assert isinstance(ours.down_proj, ExpertLayers)
    compiled = torch.compile(copy.deepcopy(ours), backend="aot_eager", fullgraph=True, dynamic=True)
    for rows in (9, 5):
        given = torch.randn(rows, 32), torch.randint(4, (rows, 2)), torch.rand(rows, 2)
        with torch.set_grad_enabled(has_grad):
            torch.testing.assert_close(compiled(*given), ours(*given))


def test_initialising_a_loaded_model_leaves_its_experts(tmp_path):
    sk.save_pretrained(stock := mixture(), tmp_path)
    ours = sk.from_pretrained(tmp_path, backend="numba")
    ours.init_weights()
    assert_same(ours, stock)


def test_an_expert_with_no_token_has_a_gradient_of_zeros():
    ours = sk.convert(mixture(), backend="numba")
    ours(IDS[:1, :1]).logits.sum().backward()
    assert sum(bool(each.weight.grad.any()) for each in experts_of(ours).down_proj) == 2


@pytest.mark.parametrize(
    ("targets", "keeps_experts"),
    [
        ({"target_modules": "all-linear"}, False),
        ({"target_modules": ["q_proj", "w1", "w2", "w3"]}, False),
        ({"target_modules": [], "target_parameters": ["experts.down_proj"]}, False),
        ({"target_modules": ["q_proj"]}, True),
        ({"target_modules": r".*\.q_proj"}, True),
    ],
)
@pytest.mark.slow
def test_an_adapter_reaches_the_experts(targets, keeps_experts, tmp_path):
    peft = pytest.importorskip("peft")
    ours = sk.convert(copy.deepcopy(stock := mixture()), backend="numba")
    with warnings.catch_warnings(record=True, action="always") as caught:
        tuned = peft.get_peft_model(stock, peft.LoraConfig(init_lora_weights=False, **targets))
        tuned.save_pretrained(tmp_path)
        served = peft.PeftModel.from_pretrained(ours, tmp_path)
    torch.testing.assert_close(served(IDS).logits, tuned(IDS).logits, atol=1e-3, rtol=1e-3)
    assert any("experts" in name for name in converted_names(served)) == keeps_experts
    assert any("run dense" in str(each.message) for each in caught) != keeps_experts


def test_compress_rounds_the_experts_that_convert_does_or_says_so(tmp_path):
    (stock := mixture(sparsity=0)).save_pretrained(tmp_path / "stock")
    expected = sk.convert(copy.deepcopy(stock), quantize="int8")
    sk.save_pretrained(expected, tmp_path / "compact")
    stock.config.architectures = [type(stock).__name__]
    stock.config.save_pretrained(tmp_path / "small")
    for source in ("stock", "compact"):
        target = tmp_path / "small" / "sparsekit.safetensors"
        rewrite(str(tmp_path / source), target, False, True, "int8")
        assert_same(loaded := sk.from_pretrained(target.parent), expected)
        assert "int8" in repr(experts_of(loaded).down_proj[1])
    mixture("GptOss").save_pretrained(tmp_path / "fused")
    notes = rewrite(str(tmp_path / "fused"), target, False, True, "int8")["notes"]
    assert any("Left in floats" in each and "experts" in each for each in notes)
