"""int8 and frozen models on a GPU."""

import copy
import gc
import io

import pytest
import torch
from torch import nn

import sparsekit as sk
from sparsekit.nn.compile import inductor, joining, operators
from sparsekit.weights import synthetic
from sparsekit.weights.formats.quantized import quantized
from sparsekit.weights.matrix import DenseMatrix

from ..helpers import converted_names, never_waiting
from ..nn.compile.test_joining import joined_graph
from ..nn.frozen.test_frozen import fresh_compiler, traced  # noqa: F401
from .test_triton import every_kernel

pytestmark = [
    pytest.mark.slow,
    pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::FutureWarning"),
    pytest.mark.filterwarnings("ignore:The CUDA Graph is empty"),  # Inductor makes one such
]


def model_for(backend, width, device, dtype=torch.bfloat16):
    model = nn.Sequential(nn.Linear(width, width), nn.Tanh(), nn.Linear(width, width, bias=False))
    for layer in model[::2]:
        zeros = "2:4" if "2_4" in backend else 0.5
        layer.weight.data = synthetic.pruned_on(device, (width, width), zeros) * 5 / width**0.5
    return model.to(device, dtype)


def assert_near(y, expected, share=0.03):
    assert (y.float() - expected.float()).norm() < share * expected.float().norm()


@every_kernel
def test_a_frozen_model_is_traced_as_plain_tensors(gpu, backend, quantize):
    stock = model_for(backend, 40, gpu)
    ours = sk.freeze(copy.deepcopy(stock), backend=backend, quantize=quantize)
    x = torch.randn(2, 40).to(gpu, torch.bfloat16)
    y = ours(x)
    assert torch.equal(traced(ours, x), y)
    assert_near(y, stock(x))
    flat = ours[2].weight.backing.flat
    assert torch.equal(
        operators.FROZEN_PRODUCT(x, flat.data.clone(), None, [], flat.description, [2, 40], False),
        ours[2](x),
    )
    assert_near(sk.restore(ours)(x), y, 0.01)


@pytest.mark.parametrize("backend", ["torch_csr", "cusparselt"])
def test_the_libraries_layouts_freeze_too(device, backend):
    stock = model_for("2_4", 64, device)
    ours = sk.freeze(copy.deepcopy(stock), backend=backend)
    x = torch.randn(8, 64).to(device, torch.bfloat16)
    assert_near(traced(ours, x), stock(x))


def test_without_triton_int8_is_left_with_the_reason_or_runs_dense(libraries):
    model, x = model_for("", 40, torch.device("cpu")), torch.randn(2, 40).bfloat16()
    with pytest.warns(sk.SparsekitWarning, match="no int8 kernel can take it: needs Triton"):
        sk.convert(model, quantize="int8")
    packed = sk.prepare(model[0].weight, quantize="int8")
    assert (packed.plan(2).backend, "needs Triton" in packed.plan(2).reason) == ("dense", True)
    assert torch.equal(sk.linear(x, packed), x @ packed.to_dense().T)


@pytest.mark.cuda
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
@pytest.mark.parametrize("has_steady_columns", [False, True])
def test_the_codes_are_the_cpus(cuda, dtype, has_steady_columns):
    weight = torch.randn(3000, 700) * torch.logspace(-6, 3, 3000)[:, None]
    if has_steady_columns:
        weight = torch.randn(3000, 700)
        weight[:, :3] = 2 + torch.randn(3000, 3) / 100
    weight[5] = 0
    on_host, on_gpu = (
        quantized(DenseMatrix(weight.to(each, dtype)), "int8") for each in ("cpu", cuda)
    )
    assert torch.equal(on_gpu.dense_codes.cpu(), on_host.dense_codes)
    assert torch.equal(on_gpu.scales.cpu(), on_host.scales)


@pytest.mark.cuda
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("make", [sk.convert, sk.freeze])
def test_one_int8_model_and_one_file_serve_both_devices(cuda, make, dtype, tmp_path):
    model = make(model_for("", 512, torch.device("cpu"), dtype), quantize="int8")
    x, state = torch.randn(3, 512).to(dtype), copy.deepcopy(model.state_dict())
    y = model(x)
    sk.save(model, tmp_path / "cpu.safetensors")
    model.cuda()
    sk.save(model, tmp_path / "gpu.safetensors")
    loaded = sk.load(model_for("", 512, cuda, dtype), tmp_path / "cpu.safetensors")
    torch.save(model, file := io.BytesIO())
    for each in (model, loaded, copy.deepcopy(model)):
        assert all(layer.plan(3).backend.startswith("triton") for layer in each[::2])
        assert_near(each(x.to(cuda)).cpu(), y)
    files = [dict(sk.read_weights(tmp_path / f"{place}.safetensors")) for place in ("cpu", "gpu")]
    torch.testing.assert_close(*files, rtol=0, atol=0)
    torch.testing.assert_close(model.cpu().state_dict(), state, rtol=0, atol=0)
    assert torch.equal(model(x), y)
    assert torch.equal(torch.load(io.BytesIO(file.getvalue()), "cpu", weights_only=False)(x), y)


def allocated():
    torch.compiler.reset(), gc.collect(), torch.cuda.synchronize()
    return torch.cuda.memory_allocated()


@pytest.mark.cuda
@every_kernel
def test_a_cuda_graph_holds_it_from_its_first_call_and_nothing_leaks(cuda, backend, quantize):
    def serve():
        stock = model_for(backend, 2048, cuda)
        ours = sk.freeze(copy.deepcopy(stock), backend=backend, quantize=quantize)
        for rows in (1, 2, 20):
            x = torch.zeros(rows, 2048, dtype=torch.bfloat16, device=cuda)
            with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
                y = ours(x)
            x.normal_(), graph.replay()
            assert_near(y, stock(x))

    serve()
    before = allocated()
    serve()
    assert allocated() == before


@pytest.fixture
def launches(monkeypatch):
    """The products that the host has run. A replayed graph runs none."""
    seen, planned_for = [], operators.planned_for
    monkeypatch.setattr(operators, "planned_for", lambda *a: seen.append(1) or planned_for(*a))
    return seen


@pytest.mark.cuda
@pytest.mark.parametrize(("backend", "quantize"), [("triton_gaps", None), ("triton_2_4", "int8")])
def test_reduce_overhead_replays_our_layers_and_nothing_leaks(cuda, backend, quantize, launches):
    def serve():
        ours = sk.freeze(model_for(backend, 2048, cuda), quantize=quantize, rows=1)
        assert len(converted_names(ours)) == 2
        compiled = torch.compile(ours, mode="reduce-overhead", fullgraph=True)
        for rows in (1, 200):  # the second unpacks
            for i in range(6):
                x = torch.randn(rows, 2048, dtype=torch.bfloat16, device=cuda)
                launches.clear()
                assert_near(compiled(x), ours(x), 0.01)
                assert bool(launches) == (i < 2)  # a warm-up, and the capture
        with never_waiting():
            compiled(x)

    serve()
    before = allocated()
    serve()
    assert allocated() == before


@pytest.mark.cuda
@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize("compiles", [False, True])
def test_generate_with_a_static_cache_replays_our_layers(cuda, launches, compiles):
    transformers = pytest.importorskip("transformers")
    sizes = {"hidden_size": 2048, "intermediate_size": 5632, "num_attention_heads": 16}
    config = transformers.LlamaConfig(**sizes, num_hidden_layers=1, vocab_size=512)
    with cuda:
        stock = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.float16).eval()
    ours = sk.freeze(sk.prune(copy.deepcopy(stock), 0.7), compile=compiles)
    assert {ours.get_submodule(n).plan(1).backend for n in converted_names(ours)} == {"triton_gaps"}
    stock.load_state_dict(ours.state_dict())
    prompt = torch.arange(3, 40, device=cuda)[None]
    settings = {"min_new_tokens": 16, "max_new_tokens": 16, "do_sample": False}
    settings |= {"output_logits": True, "return_dict_in_generate": True}
    for _ in range(2):
        launches.clear()
        found = ours.generate(prompt, cache_implementation="static", **settings)
    assert len(launches) <= len(converted_names(ours))  # a new cache is captured once more
    with torch.no_grad():
        expected = stock(found.sequences[:, :-1]).logits[0, -16:]
    assert_near(torch.cat(found.logits), expected, 0.01)


class Gated(nn.Module):
    def __init__(self, backend, width, device):
        super().__init__()
        self.parts = nn.ModuleList(model_for(backend, width, device)[0] for _ in range(3))

    def forward(self, x):
        first, second, third = (part(x) for part in self.parts)
        return first * second + third


def test_products_that_share_an_input_are_joined(gpu):
    ours = sk.freeze(Gated("2_4", 40, gpu), backend="triton_2_4")
    x = torch.randn(2, 40).to(gpu, torch.bfloat16)
    graph = joined_graph(ours, x)
    assert [n.target for n in graph.graph.nodes].count(joining.JOINED_PRODUCT) == 1
    assert torch.equal(graph(x), ours(x))


@pytest.mark.cuda
@pytest.mark.parametrize(("backend", "quantize"), [("triton_gaps", None), ("triton_2_4", "int8")])
def test_joined_products_are_right_as_branches_of_a_cuda_graph(cuda, backend, quantize):
    ours = sk.freeze(Gated(backend, 2048, cuda), backend=backend, quantize=quantize)
    options = inductor.options() | {"triton.cudagraphs": True}
    compiled = torch.compile(ours, options=options, fullgraph=True)
    for _ in range(20):
        x = torch.randn(1, 2048).to(cuda, torch.bfloat16)
        assert_near(compiled(x), ours(x), 0.01)
