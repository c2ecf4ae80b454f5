import copy
import warnings

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn
from torch.nn.utils import parametrizations, prune

import sparsekit as sk
from sparsekit.pruning import inputs, patterns
from sparsekit.weights.filters import flattened

METHODS = ["magnitude", "wanda", "admm"]
MIXING = torch.randn(32, 32, generator=torch.Generator().manual_seed(0)) * torch.logspace(0, -2, 32)


def correlated(rows, seed=0):
    return torch.randn(rows, 32, generator=torch.Generator().manual_seed(seed)) @ MIXING.T


def network(depth=3):
    blocks = [each for _ in range(depth) for each in (nn.Linear(32, 32), nn.GELU())]
    return nn.Sequential(*blocks, nn.Linear(32, 8))


def zeros(model):
    named = ((name, each.weight) for name, each in model.named_modules() if hasattr(each, "weight"))
    return {name: share for name, w in named if (share := float((w == 0).double().mean())) > 0.02}


def error(model, reference, x):
    with torch.no_grad():
        return float((model(x) - reference(x)).norm() / reference(x).norm())


DATA = [correlated(100, seed) for seed in range(4)]


@pytest.mark.parametrize("method", METHODS)
@pytest.mark.parametrize("sparsity", [0.25, 0.875, "2:4"])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float64], ids=str)
@pytest.mark.slow
def test_it_leaves_the_same_ordinary_tensors_with_exactly_those_zeros(method, sparsity, dtype):
    model = network().to(dtype)
    before, twin, drawn = list(model.parameters()), copy.deepcopy(model), torch.get_rng_state()
    data = [batch.to(dtype) for batch in DATA]
    assert sk.prune(model, sparsity, iter(data), method=method) is model
    assert zeros(model) == dict.fromkeys("024", 0.5 if sparsity == "2:4" else sparsity)
    assert sparsity != "2:4" or sk.analyze(model[2].weight).is_2_4
    assert all(old is new for old, new in zip(before, model.parameters(), strict=True))
    assert (model.training, model[0]._forward_pre_hooks, model[0].weight.dtype) == (True, {}, dtype)
    assert torch.equal(torch.get_rng_state(), drawn)
    repeated = sk.prune(twin, sparsity, data, method=method)
    torch.testing.assert_close(repeated.state_dict(), model.state_dict(), atol=0, rtol=0)


@pytest.mark.parametrize("sparsity", [0.6, "2:4"])
def test_admm_loses_far_less_on_new_data(sparsity):
    dense, x = network(), correlated(500, seed=9)
    pruned = (sk.prune(copy.deepcopy(dense), sparsity, DATA, method=each) for each in METHODS)
    by_magnitude, by_wanda, by_admm = (error(each, dense, x) for each in pruned)
    assert by_admm < 0.5 * min(by_magnitude, by_wanda)


def test_wanda_weighs_each_weight_by_its_input():
    layer = nn.Linear(4, 2, bias=False)
    layer.weight.data = torch.tensor([[4.0, 3, 2, 1], [1, 2, 30, 1]])
    sk.prune(layer, 0.5, [torch.tensor([0.1, 1, 0.1, 10]).expand(4, 4)], method="wanda")
    assert layer.weight.tolist() == [[0, 3, 0, 1], [0, 0, 30, 1]]


def test_a_layer_makes_up_for_some_of_the_errors_of_those_before(monkeypatch):
    dense, x = nn.Sequential(nn.Linear(32, 32), nn.Linear(32, 32)), correlated(500, seed=9)
    dense[1].weight.data[:, 16:] *= 1e-3  # so that pruning it costs little by itself
    corrected = sk.prune(copy.deepcopy(dense), 0.5, DATA, include="*")
    monkeypatch.setattr(inputs, "CORRECTION", 0)
    plain = sk.prune(copy.deepcopy(dense), 0.5, DATA, include="*")
    assert error(corrected, dense, x) < 0.95 * error(plain, dense, x)


@given(data=st.data(), dimensions=st.integers(1, 2))
@pytest.mark.filterwarnings("ignore:Using padding='same'")
def test_a_convolution_s_rows_are_those_that_its_matrix_multiplies(data, dimensions):
    def sizes(least):
        return data.draw(st.tuples(*[st.integers(least, 3)] * dimensions))

    padding = data.draw(st.sampled_from(["same", sizes(0)]))
    settings = {"padding": padding, "stride": 1 if padding == "same" else sizes(1)}
    settings["padding_mode"] = data.draw(st.sampled_from(["zeros", "reflect", "circular"]))
    kind = (nn.Conv1d, nn.Conv2d)[dimensions - 1]
    layer = kind(3, 5, sizes(1), dilation=sizes(1), bias=False, **settings).requires_grad_(False)
    x = torch.randn(2, 3, *[9, 11][:dimensions])
    rows = torch.cat(list(inputs.rows_of(layer, x, ())))
    torch.testing.assert_close(
        rows @ flattened(layer.weight).T, layer(x).movedim(1, -1).flatten(0, -2)
    )


def test_convolutions_are_pruned_and_their_statistics_are_left():
    dense = nn.Sequential(
        nn.Conv2d(8, 16, 3),
        nn.BatchNorm2d(16),
        nn.Conv2d(16, 16, 3, groups=16),
        nn.Conv2d(16, 4, 1),
    )
    smooth = nn.functional.interpolate(torch.randn(12, 8, 4, 4), size=20, mode="bilinear")
    by_data = sk.prune(copy.deepcopy(dense), "2:4", smooth[:8].split(2))
    assert (zeros(by_data), by_data[1].num_batches_tracked) == ({"0": 0.5}, 0)
    assert sk.analyze(flattened(by_data[0].weight.detach())).is_2_4
    plain = sk.prune(copy.deepcopy(dense), "2:4", method="magnitude")
    assert error(by_data, dense, smooth[8:]) < 0.5 * error(plain, dense, smooth[8:])


def test_embeddings_and_tied_and_output_layers_must_be_named():
    def build():
        model = nn.ModuleDict(
            {"table": nn.Embedding(32, 32), "body": network(), "head": nn.Linear(8, 8)}
        )
        model.body[2].weight = model.body[4].weight
        return model

    def pruned(**globs):
        return set(zeros(sk.prune(build(), 0.5, method="magnitude", **globs)))

    assert pruned() == pruned(include="body") == {"body.0", "body.6"}
    assert pruned(exclude="*.0") == {"body.6"}
    assert pruned(include=["table", "head", "body.2"]) == {"table", "head", "body.2", "body.4"}
    blocks = nn.ModuleList(nn.ModuleDict({"dense": nn.Linear(8, 8)}) for _ in range(2))
    assert len(zeros(sk.prune(blocks, 0.5, method="magnitude"))) == 2  # a last block is no head
    with pytest.warns(sk.SparsekitWarning, match="no layer was pruned"):
        sk.prune(nn.Embedding(4, 4), 0.5, method="magnitude")


@pytest.mark.parametrize("name", ["llama", "bert", "gpt2", "t5"])
@pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::FutureWarning")
@pytest.mark.slow
def test_hugging_face_models_need_nothing_more(name):
    from ..nn.layers.test_transformers import MODELS, transformers

    model = MODELS[name][0](transformers)
    model.get_output_embeddings().register_forward_hook(lambda *_: pytest.fail("logits were made"))
    ids = torch.randint(3, 96, (16, 20))
    batch = {"input_ids": ids} | ({"decoder_input_ids": ids} if name == "t5" else {})
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", ".*always zero")
        found = zeros(sk.prune(model, 0.5, [batch]))
    assert set(found.values()) == {0.5}
    assert len(found) == MODELS[name][1] - (name == "llama")  # whose head is converted, as untied


def test_zeros_that_are_there_stay_and_a_live_mask_goes_on_working():
    model = network()
    prune.random_unstructured(model[0], "weight", 0.25)
    prune.random_unstructured(model[2], "weight", 0.75)
    before = model[2].weight.clone()
    assert zeros(sk.prune(model, 0.5, DATA)) == {"0": 0.5, "2": 0.75, "4": 0.5}
    model(DATA[0])
    assert zeros(model) == {"0": 0.5, "2": 0.75, "4": 0.5}
    assert torch.equal(model[2].weight, before)


class Branching(nn.Module):
    """A mixture whose rows go their own ways, with an expert that gets none."""

    def __init__(self):
        super().__init__()
        self.first, self.head = nn.Linear(32, 32), None
        self.experts = nn.ModuleList(nn.ModuleDict({"up": nn.Linear(32, 32)}) for _ in range(3))

    def forward(self, x):
        x = self.first(x)
        ways = [x[:, 0] > 0, x[:, 0] <= 0][: 1 + len(x) % 2]
        return [self.experts[i].up(x[way]) for i, way in enumerate(ways)]


def test_batches_may_take_different_ways_and_a_layer_none():
    model = Branching()
    with pytest.warns(
        sk.SparsekitWarning, match=r"1 of the layers \('experts.2.up'\) were never called"
    ):
        sk.prune(model, 0.5, [correlated(300), correlated(301)])
    assert list(zeros(model).values()) == [0.5] * 4


@pytest.mark.parametrize("method", METHODS[1:])
@pytest.mark.parametrize(
    ("batch", "message"),
    [
        (correlated(3), "fewer rows than they have inputs"),
        (correlated(99) * (torch.arange(32) > 3), "inputs that were always zero"),
        (torch.zeros(99, 32), "got no input but zeros"),
        (torch.zeros(0, 32), "got no input but zeros"),
        (correlated(99) * 1e-22, "got no input but zeros"),
    ],
    ids=["few", "dead", "zeros", "empty", "tiny"],
)
def test_poor_data_gets_a_message_and_sane_weights(method, batch, message):
    layer = nn.Linear(32, 32)
    with pytest.warns(sk.SparsekitWarning, match=message):
        sk.prune(layer, 0.5, [batch], method=method)
    assert zeros(layer) == {"": 0.5}
    assert layer.weight.abs().max() < 1


def test_what_cannot_be_pruned_is_named():
    model = nn.Sequential(
        nn.Linear(6, 8), parametrizations.weight_norm(nn.Linear(8, 8)), nn.Linear(8, 8)
    )
    with pytest.warns(sk.SparsekitWarning) as caught:
        sk.prune(model, "2:4")
    said = " ".join(str(each.message) for each in caught)
    assert all(words in said for words in ["by magnitude", "multiple of 4", "parametrisation"])


@pytest.mark.parametrize("fault", [RuntimeError("midway"), KeyboardInterrupt()], ids=repr)
def test_a_failure_leaves_a_working_model(fault):
    def fail(*_):
        if zeros(model):
            raise fault

    model = network()
    with model[3].register_forward_hook(fail), pytest.raises(type(fault)) as raised:
        sk.prune(model, 0.5, DATA)
    assert isinstance(fault, KeyboardInterrupt) or "pruned 2 of 3" in raised.value.__notes__[0]
    assert zeros(model) == {"0": 0.5, "2": 0.5}
    assert model(DATA[0]).isfinite().all()
    assert not any(layer._forward_pre_hooks for layer in model)


@pytest.mark.parametrize(
    ("arguments", "error", "message"),
    [
        ({"sparsity": 50}, ValueError, "share of zeros"),
        ({"sparsity": 1}, ValueError, "below 1"),
        ({"sparsity": float("nan")}, ValueError, "share of zeros"),
        ({"sparsity": "4:8"}, ValueError, '"2:4"'),
        ({"sparsity": True}, TypeError, "share of zeros"),
        ({"method": "best"}, ValueError, "choose from"),
        ({"method": "admm", "data": None}, ValueError, "needs data"),
        ({"data": []}, ValueError, "no batch"),
        ({"data": DATA[0]}, TypeError, r"such as \[batch\]"),
        ({"data": ["some text"]}, TypeError, "a batch of data is a str"),
        ({"data": [DATA[0] / 0]}, ValueError, "0: its inputs hold NaN or Inf"),
    ],
)
def test_bad_arguments_change_nothing(arguments, error, message):
    model = network()
    with pytest.raises(error, match=message):
        sk.prune(model, **{"sparsity": 0.5, "data": DATA} | arguments)
    assert zeros(model) == {}


@given(scores=st.lists(st.integers(0, 3), min_size=24, max_size=24), share=st.floats(0, 0.99))
def test_equal_scores_still_give_the_exact_count(scores, share):
    scores = torch.tensor(scores).float().view(3, 8)
    for choose in (patterns.dropped, patterns.dropped_by_rows):
        assert choose(scores, share).sum() == round(share * 24)
    halves = patterns.dropped(scores, "2:4").view(6, 4)
    assert torch.equal(
        scores.view(6, 4)[halves].view(6, 2).sum(1), scores.view(6, 4).sort()[0][:, :2].sum(1)
    )


class Recurrent(nn.Module):
    def __init__(self):
        super().__init__()
        self.state, self.input = nn.Linear(32, 32), nn.Linear(32, 32)

    def forward(self, x):
        hidden = torch.zeros_like(x[:, 0])
        for step in x.unbind(1):
            hidden = torch.tanh(self.state(hidden) + self.input(step))
        return hidden


def test_a_layer_that_is_called_many_times_is_pruned_on_every_call():
    dense, x = Recurrent(), correlated(800).view(40, 20, 32)
    by_data = sk.prune(copy.deepcopy(dense), 0.5, [x[:10], x[10:20]], include="*")
    plain = sk.prune(copy.deepcopy(dense), 0.5, method="magnitude", include="*")
    assert zeros(by_data) == {"state": 0.5, "input": 0.5}
    assert error(by_data, dense, x[20:]) < 0.7 * error(plain, dense, x[20:])


def test_weights_of_no_layer_are_warned_of_and_adapters_are_left():
    model = network()
    model.experts = nn.Parameter(torch.ones(4, 32, 32))
    with pytest.warns(sk.SparsekitWarning, match="4,096 weights, such as those of 'experts'"):
        sk.prune(model, 0.5, DATA)
    peft = pytest.importorskip("peft")
    adapted = peft.get_peft_model(network(), peft.LoraConfig(target_modules=["2"]))
    found = zeros(sk.prune(adapted, 0.5, method="magnitude"))
    assert "base_model.model.2.base_layer" in found
    assert not any("lora_A" in name for name in found)


def test_a_loader_may_reuse_its_buffer_and_autocast_reaches_the_passes():
    model, buffer = network(), torch.empty(100, 32)
    expected = sk.prune(copy.deepcopy(model), 0.5, DATA)
    sk.prune(model, 0.5, (buffer.copy_(batch) for batch in DATA))
    torch.testing.assert_close(model.state_dict(), expected.state_dict(), atol=0, rtol=0)
    with torch.autocast("cpu", torch.bfloat16):
        assert len(zeros(sk.prune(network(), 0.5, [each.bfloat16() for each in DATA]))) == 3
