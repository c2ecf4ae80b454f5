"""A converted graph network is saved, copied, compiled and reported as any other model is."""

import copy
import io
import json

import pytest
import torch

import sparsekit as sk
from sparsekit.nn.graphs.layers import GraphLayer

from ...helpers import run_python
from .networks import (
    LAYERS,
    NODES,
    WIDTH,
    Network,
    adjacency,
    assert_alike,
    edges,
    features,
    pyg,
    twins,
)

pytestmark = pytest.mark.filterwarnings("ignore:Sparse")


def count_converted(model):
    return sum(isinstance(each, GraphLayer) for each in model.modules())


def test_it_keeps_its_classes_names_and_parameters():
    model = Network()
    parameters, keys = list(model.parameters()), list(model.state_dict())
    assert sk.convert(model) is model and count_converted(sk.convert(model)) == 2
    assert isinstance(model.first, pyg.GCNConv) and repr(model.first) == f"GCNConv({WIDTH}, 8)"
    assert list(map(id, model.parameters())) == list(map(id, parameters))
    assert list(model.state_dict()) == keys
    assert type(sk.restore(model).first) is pyg.GCNConv and "_graphs" not in vars(model.first)
    assert count_converted(sk.convert(model, exclude="first")) == 1


def test_a_copy_and_a_pickle_stay_converted_and_hold_no_graph(products):
    (stock, ours), x, edge_index = twins(Network()), features(), edges()
    before, after = io.BytesIO(), io.BytesIO()
    torch.save(ours, before)
    ours(x, edge_index)
    torch.save(ours, after)
    assert before.tell() == after.tell()
    for twin in (copy.deepcopy(ours), torch.load(io.BytesIO(after.getvalue()), weights_only=False)):
        products.clear()
        assert_alike(stock, twin, x, edge_index)
        assert len(products) == 2


@pytest.mark.slow
def test_a_pickle_opens_in_another_process(tmp_path):
    (stock, ours), inputs = twins(pyg.SAGEConv(WIDTH, 5)), (features(), edges())
    torch.save((ours, inputs, stock(*inputs)), path := tmp_path / "layer.pt")
    run_python(f"""
        import torch
        layer, inputs, expected = torch.load({str(path)!r}, weights_only=False)
        torch.testing.assert_close(layer(*inputs), expected)
        assert type(layer).__mro__[1].__name__ == "GraphLayer"
    """)


def test_freeze_and_load_convert_them_too(tmp_path):
    stock, x, edge_index = Network().eval(), features().float(), edges()
    sk.save(stock, path := tmp_path / "model.safetensors")
    for model in (sk.freeze(copy.deepcopy(stock)), sk.load(Network(), path)):
        assert count_converted(model) == 2
        torch.testing.assert_close(model(x, edge_index), stock(x, edge_index))


def test_it_trains_as_stock_does():
    both, x, edge_index = twins(Network(pyg.SAGEConv)), features(), edges()
    for model in both:
        optimizer = torch.optim.Adam(model.parameters(), 0.1)
        for _ in range(4):
            optimizer.zero_grad()
            model(x, edge_index).square().mean().backward()
            optimizer.step()
    torch.testing.assert_close(*(each.state_dict() for each in both))


def test_layers_whose_width_comes_with_the_first_call():
    ours, x, edge_index = sk.convert(pyg.SAGEConv(-1, 5)), features().float(), edges()
    y, stock = ours(x, edge_index), pyg.SAGEConv(WIDTH, 5)
    stock.load_state_dict(ours.state_dict())
    torch.testing.assert_close(y, stock(x, edge_index))


@pytest.mark.filterwarnings("ignore")
def test_a_heterogeneous_model_converted_before_or_after(products):
    types = [("a", "to", "b"), ("b", "to", "a")]
    x, graphs = {"a": features(), "b": features()}, {each: edges() for each in types}
    stock, ours = twins(pyg.to_hetero(Network(pyg.SAGEConv), (["a", "b"], types)))
    early = pyg.to_hetero(twins(Network(pyg.SAGEConv))[1], (["a", "b"], types))
    early.load_state_dict(stock.state_dict())
    for model in (ours, early):
        products.clear()
        torch.testing.assert_close(model(x, graphs), stock(x, graphs))
        assert len(products) == 4


@pytest.mark.slow
@pytest.mark.parametrize("name", ["GCN", "SAGE", "SAGE, max", "GraphConv, mean", "GAT"])
def test_it_compiles_with_no_graph_break(name, products):
    torch.compiler.reset()
    stock, ours = twins(LAYERS[name][0]())
    compiled = torch.compile(ours, backend="aot_eager", fullgraph=True, dynamic=True)
    for nodes in (NODES, NODES + 5):
        x, edge_index = features(nodes).requires_grad_(), edges()
        weights = [torch.rand(edge_index.shape[1]).to(x).requires_grad_()] * LAYERS[name][1]
        assert_alike(stock, compiled, x, edge_index, *weights)
    assert len(products) == 2


@pytest.mark.slow
def test_compiled_it_takes_a_matrix_and_refuses_a_bad_edge():
    torch.compiler.reset()
    stock, ours = twins(pyg.SAGEConv(WIDTH, 5))
    compiled = torch.compile(ours, backend="aot_eager")
    with pytest.raises(ValueError, match="every edge must join two"):
        compiled(features(), edges() + 5)
    assert_alike(stock, compiled, features(), adjacency())


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore")
def test_what_is_exported_or_scripted_is_stock():
    (stock, ours), inputs = twins(Network(pyg.SAGEConv)), (features(), edges())
    exported = torch.export.export(ours, inputs)
    assert "sparsekit" not in exported.graph_module.code
    for module in (exported.module(), torch.jit.script(ours.first)):
        expected = stock.first if isinstance(module, torch.jit.ScriptModule) else stock
        torch.testing.assert_close(module(*inputs), expected(*inputs))
    assert count_converted(ours) == 2


def test_the_report_lists_them():
    model = Network()
    assert "Convert this model: sparse products pass the messages of 2" in str(sk.explain(model))
    report = sk.explain(sk.convert(model, exclude="second"))
    listed = json.loads(json.dumps(report.to_dict()))["graph_layers"]
    assert [(each["name"], each["status"]) for each in listed] == [
        ("first", "converted"),
        ("second", "left"),
    ]
