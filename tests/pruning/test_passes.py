"""How `prune` calls a model: once at a time, to its end, and computing each block few times."""

import copy
import threading
import warnings
from collections import Counter
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

import sparsekit as sk
from sparsekit.nn.example import padding
from sparsekit.pruning import replay, run, sweeps

from .test_prune import DATA, network, zeros


@pytest.fixture
def chosen(monkeypatch):
    """The kind of sweeps that each call of `prune` has used."""
    kinds = []

    def noting(*arguments):
        kinds.append(type(found := sweeps.sweeps_for(*arguments)))
        return found

    monkeypatch.setattr(run, "sweeps_for", noting)
    return kinds


def by_whole_passes(model, data, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(replay, "is_faithful", lambda *_: False)
        return sk.prune(copy.deepcopy(model), 0.5, data)


def assert_same(one, other):
    torch.testing.assert_close(one.state_dict(), other.state_dict(), atol=1e-4, rtol=1e-3)


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.gate, self.up, self.down = (nn.Linear(32, 32) for _ in range(3))

    def forward(self, x):
        self.last = self.gate(x).tanh_()
        return x.add_(self.down(self.last * self.up(x)))


class Stack(nn.Module):
    def __init__(self, depth=4, glue=lambda model, block, x, earlier: block(x)):
        super().__init__()
        self.blocks, self.glue = nn.ModuleList(Block() for _ in range(depth)), glue
        self.carried = torch.zeros(32)

    def forward(self, x):
        earlier = []
        for block in self.blocks:
            earlier.append(x)
            x = self.glue(self, block, x.clone(), earlier)
        assert x.any(), "as a model that checks its result would"
        return x


def storing(model, block, x, _):
    model.stored = x.tanh()
    return block(x) + model.stored


def carrying(model, block, x, _):
    y = block(x + model.carried)
    model.carried = y.mean(0).tanh()
    return y


def seeded(model, block, x, _):
    if not model.carried.any():
        model.carried = x.mean(0).tanh()
    return block(x + model.carried)


def in_a_thread(model, block, x, _):
    with ThreadPoolExecutor() as pool:
        return pool.submit(torch.no_grad()(block), x).result()


def for_some_batches(model, block, x, earlier):
    return block(x if earlier[0].equal(DATA[0]) else x + earlier[:2][-1])


GLUES = {
    "seeded": (seeded, sweeps.Sweeps),
    "in a thread": (in_a_thread, sweeps.Sweeps),
    "for some batches": (for_some_batches, sweeps.Replays),
    "plain": (lambda model, block, x, earlier: block(x), sweeps.Replays),
    "residual": (lambda model, block, x, earlier: x + block(x.tanh()), sweeps.Replays),
    "long skip": (lambda model, block, x, earlier: block(x + earlier[:2][-1]), sweeps.Replays),
    "steered": (lambda model, block, x, earlier: block(x / x.abs().max().item()), sweeps.Replays),
    "storing": (storing, sweeps.Replays),
    "reading a block": (lambda model, block, x, earlier: block(x) + block.last, sweeps.Sweeps),
    "carrying": (carrying, sweeps.Sweeps),
}


@pytest.mark.parametrize("name", GLUES)
@pytest.mark.filterwarnings("ignore:.*always zero")
@pytest.mark.slow
def test_replays_prune_as_whole_passes_do_or_are_not_used(name, chosen, monkeypatch):
    model = Stack(glue=GLUES[name][0])
    expected = by_whole_passes(model, DATA, monkeypatch)
    assert_same(sk.prune(model, 0.5, DATA), expected)
    assert chosen == [sweeps.Sweeps, GLUES[name][1]]
    assert len(zeros(model)) == 12 and not model.carried.any()


@pytest.mark.parametrize("name", ["llama", "bert", "gpt2", "t5"])
@pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::FutureWarning", "ignore:.*zero")
@pytest.mark.slow
def test_hugging_face_models_are_replayed(name, chosen, monkeypatch):
    from ..nn.layers.test_transformers import MODELS, transformers

    model, ids = MODELS[name][0](transformers), torch.randint(3, 96, (16, 20))
    data = [{"input_ids": ids} | ({"decoder_input_ids": ids} if name == "t5" else {})]
    expected = by_whole_passes(model, data, monkeypatch)
    assert_same(sk.prune(model, 0.5, data), expected)
    assert chosen[1] is sweeps.Replays


@pytest.mark.parametrize("make", [Stack, network])
@pytest.mark.filterwarnings("ignore:.*always zero")
@pytest.mark.slow
def test_neither_a_layer_s_calls_nor_what_is_kept_grows_with_the_depth(make, monkeypatch):
    keep, most = replay.Replay._keep, []

    def counting(self, *arguments):
        keep(self, *arguments)
        kept.append(len(self._kept))

    monkeypatch.setattr(replay.Replay, "_keep", counting)
    for depth in (8, 24):
        model, calls, kept = make(depth), Counter(), []
        for layer in model.modules():
            if isinstance(layer, nn.Linear):
                layer.register_forward_hook(lambda layer, *_, calls=calls: calls.update([layer]))
        sk.prune(model, 0.5, DATA)
        most.append((max(calls.values()), max(kept)))
    assert most[0] == most[1] and most[0][1] == 1


def test_forward_runs_on_the_caller_s_thread_once_at_a_time_and_to_its_end():
    lock, seen = threading.Lock(), set()

    class Served(nn.Module):
        def __init__(self):
            super().__init__()
            self.net = network()

        def forward(self, x):
            assert lock.acquire(blocking=False)
            seen.add((threading.get_ident(), threading.active_count()))
            y = self.net(x * torch.vmap(torch.vmap(torch.le, (None, 0)))(x[:, 0], x))
            lock.release()
            return y

    assert len(zeros(sk.prune(Served(), 0.5, DATA))) == 3
    assert seen == {(threading.get_ident(), threading.active_count())} and not lock.locked()


class Masked(nn.Module):
    """It calls its layers on x of shape (batch, time, 32), arranged in some way."""

    def __init__(self, layers, arrange):
        super().__init__()
        self.layers, self.arrange = layers, arrange

    def forward(self, x, attention_mask=None, src_key_padding_mask=None, mask=None, extra=None):
        return self.layers(self.arrange(x))


ARRANGEMENTS = {
    "as it is": lambda x: x,
    "flat": lambda x: x.flatten(0, 1),
    "time first": lambda x: x.transpose(0, 1),
    "with heads": lambda x: x[:, None].expand(-1, 3, -1, -1),
    "channels first": lambda x: x.mT,
}
REAL = torch.arange(100) < torch.tensor([[100], [60], [30], [70]])
ADDED = torch.zeros(4, 100).masked_fill(~REAL, -torch.inf)
BATCHES = {
    "positional": lambda x: (x, REAL.long()),
    "keyword": lambda x: {"x": x, "attention_mask": REAL.float()},
    "nested": lambda x: {"x": x, "extra": {"features": {"attention_mask": REAL}}},
    "for each query": lambda x: (x, ADDED[:, None, None]),
    "torch's": lambda x: {"x": x, "src_key_padding_mask": ~REAL},
    "torch's floats": lambda x: {"x": x, "src_key_padding_mask": ADDED},
    "true at tokens": lambda x: {"x": x, "mask": REAL},
    "for broadcasting": lambda x: {"x": x, "mask": REAL[..., None]},
    "true at padding": lambda x: {"x": x, "mask": ~REAL},
}


@pytest.mark.parametrize(
    ("arrangement", "form"),
    [*((each, "keyword") for each in ARRANGEMENTS), *(("as it is", each) for each in BATCHES)],
)
@pytest.mark.slow
def test_padding_is_ignored(arrangement, form):
    layers = nn.Conv1d(32, 32, 1) if arrangement == "channels first" else network()
    x, arrange = torch.cat(DATA).view(4, 100, 32), ARRANGEMENTS[arrangement]
    expected = sk.prune(Masked(copy.deepcopy(layers), arrange), 0.5, [x[REAL][None]])
    model = Masked(layers, arrange)
    assert_same(sk.prune(model, 0.5, [BATCHES[form](x.where(REAL[..., None], 1e3))]), expected)


@pytest.mark.parametrize("is_true_at_tokens", [True, False])
@pytest.mark.parametrize("ends", [(5, 0), (0, 5)], ids=["left", "right"])
def test_a_mask_of_either_kind_is_told_by_the_input(is_true_at_tokens, ends):
    ids = nn.functional.pad(torch.randint(1, 9, (9, 4)), ends)
    mask = (ids > 0) == is_true_at_tokens
    assert padding.masks_of(network(), {"ids": ids, "mask": mask})["mask"].equal(ids > 0)
    assert padding.masks_of(network(), {"x": torch.randn(9, 9, 2), "mask": mask}) == {}


@pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::FutureWarning", "ignore:.*zero")
def test_an_encoder_s_mask_is_for_its_states_and_not_for_the_decoder_s(monkeypatch):
    from ..nn.layers.test_transformers import MODELS, transformers

    rows, pruned = {}, run._Pruning._pruned

    def noting(self, target, moments):
        rows[target.name] = moments.rows
        return pruned(self, target, moments)

    monkeypatch.setattr(run._Pruning, "_pruned", noting)
    ids, mask = torch.randint(3, 96, (8, 20)), (torch.arange(20) < 10).expand(8, 20).long()
    batch = {"input_ids": ids, "attention_mask": mask, "decoder_input_ids": ids}
    sk.prune(MODELS["t5"][0](transformers), 0.5, [batch], method="wanda")
    of_encoder = {
        n
        for n in rows
        if n.startswith("encoder") or n.endswith(("DecAttention.k", "DecAttention.v"))
    }
    assert rows == {name: 80 if name in of_encoder else 160 for name in rows}


class Embedding(nn.Module):
    """It makes its own mask."""

    def __init__(self, batch_first):
        super().__init__()
        layer = nn.TransformerEncoderLayer(32, 4, 32, batch_first=batch_first)
        self.table = nn.Embedding(50, 32)
        self.encoder = nn.TransformerEncoder(layer, 2, enable_nested_tensor=batch_first)
        self.batch_first = batch_first

    def forward(self, ids):
        x = self.table(ids if self.batch_first else ids.T)
        return self.encoder(x, src_key_padding_mask=ids == 0)


@pytest.mark.parametrize("batch_first", [True, False])
@pytest.mark.parametrize("more", [4, 10], ids=["square", "oblong"])
def test_a_mask_that_the_model_makes_counts_too(batch_first, more):
    model, ids = Embedding(batch_first), torch.randint(1, 50, (24, 20))
    with warnings.catch_warnings(action="ignore"):
        expected = sk.prune(copy.deepcopy(model), 0.5, [ids], method="wanda")
        sk.prune(model, 0.5, [nn.functional.pad(ids, (0, more))], method="wanda")
    assert_same(model, expected)
    assert len(zeros(model)) == 6


def test_a_loader_with_labels_is_told_what_to_pass():
    x = torch.cat(DATA)
    loader = DataLoader(TensorDataset(x, torch.zeros(400, dtype=torch.long)), 100)
    for model in (network(), Masked(network(), torch.neg)):
        for use in (sk.prune, lambda model, _, data: sk.compare(model, copy.deepcopy(model), data)):
            with pytest.raises(ValueError, match=r"has 2 items.*\(x for x, y in loader\)"):
                use(model, 0.5, loader)
        assert zeros(model) == {}
        assert len(zeros(sk.prune(model, 0.5, (x for x, y in loader)))) == 3
