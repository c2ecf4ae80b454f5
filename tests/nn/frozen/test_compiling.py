"""`freeze(compile=True)`."""

import copy
import inspect
import pickle

import pytest
import torch
from torch import nn
from torch._dynamo.utils import counters

import sparsekit as sk
from sparsekit.host.torch_private import compiler
from sparsekit.nn.compile import inductor, operators
from sparsekit.nn.frozen import compiling, generating

from ...helpers import pruned_linear, run_python
from ..layers.test_attention import IDS, MASK, SIZES, llama
from .test_folding import Block, norm
from .test_folding import X as IMAGES
from .test_frozen import fresh_compiler  # noqa: F401

pytestmark = [
    pytest.mark.slow,
    pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::FutureWarning"),
    pytest.mark.skipif(not compiler.has_cpp_compiler(), reason="needs a C++ compiler"),
]
X = torch.linspace(-1, 1, 5 * 24).view(5, 24)


class Gated(nn.Module):
    def __init__(self):
        super().__init__()
        self.gate, self.up = pruned_linear(24, 40), pruned_linear(24, 40, bias=False)
        self.down, self.norm = pruned_linear(40, 24), nn.LayerNorm(24)
        self.factor, self.settings = 2.0, {"offsets": [1.0]}

    def forward(self, x):
        y = self.down(self.gate(x).sigmoid() * self.up(x))
        return self.norm(y) * self.factor + sum(self.settings["offsets"])


def twins(make=Gated, **options):
    stock = make().eval()
    return stock, sk.freeze(copy.deepcopy(stock), compile=True, **{"backend": "numba"} | options)


@pytest.fixture(autouse=True)
def graphs():
    counters.clear()
    return lambda: counters["stats"]["unique_graphs"]


@pytest.fixture
def without_inductor(monkeypatch):
    """For tests of guards, which are Dynamo's alone."""
    monkeypatch.setattr(torch._TorchCompileInductorWrapper, "__call__", lambda _, g, *a, **k: g)


def test_any_shape_is_right_with_few_graphs_and_joined_launches(graphs, monkeypatch):
    (stock, ours), sizes, bind = twins(), set(), inductor.joined.bind
    monkeypatch.setattr(inductor.joined, "bind", lambda w, n: sizes.add(len(w)) or bind(w, n))
    for shape in [(3, 3, 24), (2, 24, 24), (40, 7, 24), (1, 9, 24), (1, 2, 24)]:
        x = torch.randn(shape)
        torch.testing.assert_close(ours(x), stock(x))
    assert (graphs(), sizes) == (2, {1, 2})
    x = torch.randn(24, 5).T
    torch.testing.assert_close(ours(x), stock(x))
    with pytest.raises(sk.SparsekitError, match="24"):
        ours(torch.randn(5, 23))


def test_models_of_one_class_do_not_share_what_was_compiled(without_inductor):
    class Breaking(Gated):
        def forward(self, x):
            x = self.norm(x)
            torch._dynamo.graph_break()
            return super().forward(x)

    for kind in (Gated, Breaking):
        pairs = [twins(kind), twins(kind)]
        pairs[1][0].factor = pairs[1][1].factor = 5.0
        for stock, ours in pairs * 2:
            torch.testing.assert_close(ours(X), stock(X))


CHANGES = {
    "a write": lambda m: m.norm.weight.data.mul_(3),
    "new data": lambda m: setattr(m.norm.weight, "data", torch.full((48,), 3.0)[::2]),
    "a bias": lambda m: setattr(m.up, "bias", nn.Parameter(torch.ones(40), False)),
    "an attribute": lambda m: setattr(m, "factor", 3.0),
    "a list": lambda m: m.settings["offsets"].append(4.0),
    "a module": lambda m: setattr(m, "norm", nn.Tanh()),
    "a hook": lambda m: m.up.register_forward_hook(lambda _, __, y: y * 2),
    "a class": lambda m: setattr(m.norm, "__class__", nn.Tanh),
    "a forward": lambda m: setattr(m.norm, "forward", torch.sin),
    "a dtype": lambda m: m.double().register_forward_pre_hook(lambda _, args: args[0].double()),
}


@pytest.mark.parametrize("change", CHANGES)
def test_a_change_is_seen_by_the_next_call(change, without_inductor):
    stock, ours = twins()
    ours(X)
    CHANGES[change](stock), CHANGES[change](ours)
    torch.testing.assert_close(ours(X), stock(X))


@pytest.mark.parametrize("view", [lambda t: t[:3], lambda t: t.T], ids=["shape", "strides"])
def test_another_view_of_the_same_memory_is_seen(view):
    class Nearest(Gated):
        def __init__(self):
            super().__init__()
            self.register_buffer("centres", torch.randn(24, 24))

        def forward(self, x):
            return (super().forward(x)[:, None] - self.centres).square().sum(-1)

    stock, ours = twins(Nearest)
    for model in (stock, ours):
        model(X)
        model.centres.data = view(model.centres.data)
    torch.testing.assert_close(ours(X), stock(X))


def test_a_hook_keeps_its_effects_and_sees_its_variables(without_inductor):
    (stock, ours), seen, factor = twins(), [], 1.0
    for model in (stock, ours):
        model.up.register_forward_hook(lambda _, __, y: seen.append(y) or y * factor)
    for factor in (1.0, 3.0):  # noqa: B007
        torch.testing.assert_close(ours(X), stock(X))
    torch.testing.assert_close(seen[::2], seen[1::2])
    assert len(seen) == 4


def test_what_changes_nothing_compiles_nothing(graphs, without_inductor):
    _, ours = twins()
    for _ in range(compiling.MOST_CHANGES + 2):
        ours.train().eval().to("cpu").register_forward_hook(print).remove()
        sk.explain(ours, example=X)
        ours(X)
    assert graphs() == 1


def test_a_model_that_keeps_changing_is_left_uncompiled(without_inductor):
    class Counting(Gated):
        def forward(self, x):
            self.factor += 1
            return super().forward(x)

    stock, ours = twins(Counting)
    with pytest.warns(sk.SparsekitWarning, match="keep changing"):
        for _ in range(compiling.MOST_CHANGES + 3):
            torch.testing.assert_close(ours(X), stock(X))


def test_gradients_copies_and_restoring(graphs, without_inductor):
    stock, ours = twins()
    ours(X), ours.norm.requires_grad_()
    gradients = (torch.autograd.grad(m(X).square().sum(), m.norm.weight) for m in (ours, stock))
    torch.testing.assert_close(*gradients)
    assert graphs() == 1
    ours.norm.requires_grad_(False)
    for each in (copy.deepcopy(ours), pickle.loads(pickle.dumps(ours)), sk.restore(ours)):
        torch.testing.assert_close(each(X), stock(X))
    assert (graphs(), "forward" in vars(ours)) == (3, False)


def test_forward_itself_is_compiled_and_keeps_its_signature(graphs, without_inductor):
    stock, ours = twins()
    torch.testing.assert_close(ours.forward(x=X), stock(X))
    assert (graphs(), inspect.signature(ours.forward)) == (1, inspect.signature(stock.forward))
    torch.testing.assert_close(torch.export.export(ours, (X,)).module()(X), stock(X))


def test_fused_convolutions_are_compiled(graphs):
    stock, ours = twins(lambda: nn.Sequential(nn.MaxPool2d(2), nn.Tanh(), Block()), quantize="int8")
    eager = sk.freeze(copy.deepcopy(stock), backend="numba", quantize="int8")
    for x in (IMAGES, torch.randn(3, 16, 20, 7)):
        y = ours(x)
        assert y.is_contiguous() and (y - eager(x)).abs().max() < 0.01 * y.abs().max()
        assert (y - stock(x)).abs().max() < 0.03 * y.abs().max()
    assert graphs() == 1


@pytest.mark.parametrize("order", [torch.contiguous_format, torch.channels_last], ids=str)
def test_compiled_code_calls_convolutions_directly_in_either_format(order, monkeypatch):
    stock, ours = twins(lambda: nn.Sequential(Block(), nn.Tanh(), Block()))
    calls, call = [], inductor.fused_convolution
    monkeypatch.setattr(inductor, "fused_convolution", lambda *a: calls.append(1) or call(*a))
    images = IMAGES.contiguous(memory_format=order)
    for x in (images, images[:, :, ::2, 1:], images[:, :, :1, :1]):
        torch.testing.assert_close(ours(x), stock(x))
    assert len(calls) == 12
    assert ours(images).is_contiguous(memory_format=order)


def test_images_stay_channels_last_between_blocks(monkeypatch):
    def make():
        stem = nn.Conv2d(16, 16, 1, groups=2), nn.Tanh(), nn.MaxPool2d(2)
        return Listed(*stem, *(nn.Sequential(nn.Conv2d(16, 16, 3, 1, 1), norm()) for _ in "ab"))

    class Listed(nn.Sequential):
        def forward(self, x):
            return super().forward(x) if x.ndim == 4 else None

    (stock, ours), copies, in_format = twins(make, quantize="int8"), [], operators.in_format
    monkeypatch.setattr(operators, "in_format", lambda x, to: copies.append(to) or in_format(x, to))
    y = ours(IMAGES)
    assert copies == [torch.contiguous_format]
    assert y.is_contiguous() and (y - stock(IMAGES)).abs().max() < 0.03 * y.abs().max()


def test_a_block_that_ran_alone_during_a_change_leaves_nothing_stale(graphs, without_inductor):
    stock, ours = twins(lambda: nn.Sequential(nn.Tanh(), Block()))
    ours(IMAGES)
    ours[1].adds = False
    ours[1](IMAGES)
    ours[1].adds = True
    torch.testing.assert_close(ours(IMAGES), stock(IMAGES))
    assert graphs() == 1


def test_on_a_gpu_the_static_cache_keeps_the_marks_that_cuda_graphs_need(
    monkeypatch, graphs, without_inductor
):
    transformers = pytest.importorskip("transformers")
    monkeypatch.setattr(generating, "_is_on_a_gpu", torch.is_tensor)
    (stock, ours), settings = twins(llama), {"max_new_tokens": 3}
    cache = transformers.StaticCache(ours.config, max_cache_len=30)
    found = ours.generate(IDS, past_key_values=cache, **settings)
    assert torch.equal(found, stock.generate(IDS, **settings))
    assert all(each.keys._dynamo_static_input_type for each in cache.layers)
    assert graphs() == 1


@pytest.mark.filterwarnings("ignore:Position ids are not supported")
def test_generate_gets_a_static_cache_unless_it_needs_another(graphs):
    stock, ours = twins(llama)
    for length, written in [(20, 4), (11, 9)]:
        settings = {"attention_mask": MASK[:, :length], "max_new_tokens": written}
        found, expected = (m.generate(IDS[:, :length], **settings) for m in (ours, stock))
        assert torch.equal(found, expected)
    assert (graphs(), ours.generation_config.cache_implementation) == (2, None)
    with torch.compiler.set_stance("force_eager"):
        for more in ({"num_beams": 2}, {"use_cache": False}, {"prompt_lookup_num_tokens": 2}):
            found, expected = (m.generate(IDS[:1], max_new_tokens=4, **more) for m in (ours, stock))
            assert torch.equal(found, expected)
        whole = ours.generate(IDS, max_new_tokens=2, return_dict_in_generate=True)
        assert any(type(each).__name__ == "DynamicCache" for each in whole.values())
        assert ours.generate(IDS, max_new_tokens=10**10, max_time=0.0).shape == (2, 21)
        twin = pickle.loads(pickle.dumps(ours))
        assert torch.equal(*(m.generate(IDS, max_new_tokens=3) for m in (twin, stock)))
        peft = pytest.importorskip("peft")
        prompted = peft.PromptTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=3)
        tuned = peft.get_peft_model(twin, prompted)
        assert tuned.generate(input_ids=IDS, max_new_tokens=2).shape == (2, 22)
    assert "generate" not in vars(sk.restore(ours))


def test_falcon_with_alibi_keeps_its_usual_cache():
    transformers = pytest.importorskip("transformers")
    config = transformers.FalconConfig(**SIZES, alibi=True)
    stock, ours = twins(lambda: transformers.FalconForCausalLM(config))
    with torch.compiler.set_stance("force_eager"):
        assert torch.equal(*(m.generate(IDS, max_new_tokens=3) for m in (ours, stock)))


def test_the_compiling_that_transformers_does_on_a_gpu_takes_our_options(graphs):
    stock, ours = twins(llama)
    settings = generating._for_cuda_graphs()
    settings._compile_all_devices = True
    assert settings == generating._for_cuda_graphs()
    found = ours.generate(IDS, max_new_tokens=4, compile_config=settings)
    assert torch.equal(found, stock.generate(IDS, max_new_tokens=4))
    assert (graphs(), hasattr(ours, "_compiled_call")) == (2, True)


PROCESS = """
import pytest, torch, sparsekit as sk
from torch._dynamo.utils import counters
torch.manual_seed(0)
stock = torch.nn.Sequential(torch.nn.Linear(32, 48), torch.nn.Tanh())
x = torch.randn(5, 32)
y = stock(x)
"""


def test_a_second_process_starts_from_the_cache():
    code = """
torch.testing.assert_close(sk.freeze(stock, backend="numba_bitmask_gemm", compile=True)(x), y)
assert counters["inductor"]["fxgraph_cache_{}"] == 1
"""
    for outcome in ("miss", "hit"):
        run_python(PROCESS + code.format(outcome))


def test_a_bad_index_is_an_error_on_any_thread():
    run_python("""
        import pytest, torch, sparsekit as sk
        from torch import nn
        torch.set_num_threads(2)
        model = nn.Sequential(nn.Embedding(128, 256), nn.LayerNorm(256), nn.Linear(256, 8))
        sk.freeze(model, backend="numba", compile=True)
        ids = torch.zeros(4, 300, dtype=torch.int64)
        ids[3, 200] = -1
        with pytest.raises(IndexError):
            model(ids)
    """)


def test_without_a_cpp_compiler_it_says_so_and_runs_frozen():
    code = """
with pytest.warns(sk.SparsekitWarning, match="not compiled.*C.. compiler"):
    sk.freeze(stock, backend="numba", compile=True)
torch.testing.assert_close(stock(x), y)
assert "frozen" in repr(stock)
"""
    run_python(PROCESS + code, CXX="no-such-compiler")
