"""What is held for a sparse matrix, what is predicted, and what the reports say."""

import dataclasses
import json
import pickle
import warnings

import numpy as np
import pytest
import scipy.io
import scipy.sparse
import torch

import sparsekit as sk
from sparsekit.backends.csr_counting import csr_work
from sparsekit.cli.main import main
from sparsekit.planning.analysis import problem_of
from sparsekit.report.bench import matrix
from sparsekit.weights import synthetic
from sparsekit.weights.matrix import as_matrix

from ..backends.counted_work import CPUS
from ..helpers import NUMBA
from .examples import with_row_lengths


def csr_bytes(a):
    return a.data.nbytes + 4 * (a.nnz + a.shape[0] + 1)


@pytest.mark.parametrize(
    ("nodes", "entries"),
    [(3000, 10**5), (10**5, 10**6), pytest.param(10**6, 10**7, marks=pytest.mark.slow)],
)
def test_a_graph_takes_little_more_than_csr(nodes, entries):
    a = synthetic.graph(nodes, entries, 0.85)
    packed = sk.prepare(a)
    assert packed.nbytes <= 1.5 * csr_bytes(a)
    assert packed.T.nbytes <= 1.5 * csr_bytes(a)


@pytest.mark.parametrize("backend", [name for name in NUMBA if name.endswith("_deep")])
def test_predicted_sizes_allow_for_uneven_rows(backend):
    a = with_row_lengths(([3] * 255 + [4000]) * 20, 50_000)
    predicted = sk.explain(a, backend=backend).to_dict()["nbytes"]
    assert sk.prepare(a, backend=backend).nbytes == pytest.approx(predicted, rel=0.3)


def test_a_budget_is_kept_or_there_is_a_warning():
    a = synthetic.graph(50_000, 500_000, 0.9)
    dense_bytes = 4 * 50_000**2
    with warnings.catch_warnings(action="error"):
        assert sk.prepare(a, memory_budget=5e6 / dense_bytes).nbytes <= 5e6
    with pytest.warns(sk.SparsekitWarning, match="no layout fits"):
        sk.prepare(a, memory_budget=1e6 / dense_bytes)


def test_a_band_is_counted_as_missing_the_caches_far_less_than_its_rows_shuffled():
    band, misses = synthetic.banded(500_000, 5), []
    for a in (band, band[np.random.default_rng(0).permutation(500_000)]):
        problem = dataclasses.replace(problem_of(as_matrix(a)), cpu=CPUS["avx2"])
        misses.append(csr_work(problem, 16, 1)["fetches_from_l3"] / a.nnz)
    assert misses[0] < 0.02
    assert misses[1] > 0.2


def test_a_pickled_matrix_is_still_one():
    packed = sk.prepare(synthetic.graph(200_000, 300_000, 0.5))
    twin, b = pickle.loads(pickle.dumps(packed)), torch.randn(200_000)
    assert twin.plan(4) == packed.plan(4)
    assert torch.equal(twin @ b, packed @ b)


@pytest.fixture(scope="module")
def graph_file(tmp_path_factory):
    path = tmp_path_factory.mktemp("graph") / "graph.npz"
    scipy.sparse.save_npz(path, synthetic.graph(400_000, 500_000, 0.5), compressed=False)
    return path


def test_explain_compares_a_huge_matrix_with_its_peers_alone(graph_file):
    a = scipy.sparse.load_npz(graph_file)
    reports = [
        sk.explain(each, rows=[1, 8]) for each in (graph_file, a, sk.prepare(a, rows=[1, 8]))
    ]
    for report in reports:
        assert "vs scipy" in str(report)
        assert "F.linear" not in str(report)
        assert report.to_dict()["matmul"] == reports[0].to_dict()["matmul"]
    plans = reports[0].to_dict()["matmul"]["plans"]
    assert [plan["seconds"] for plan in plans] == [sk.prepare(a).plan(n).seconds for n in (1, 8)]


def test_a_matrix_that_could_be_a_layer_gets_both_comparisons():
    shown = str(sk.explain(scipy.sparse.csr_array(synthetic.pruned((64, 64), 0.9).numpy())))
    assert "vs scipy" in shown
    assert "vs F.linear" in shown


def test_only_what_was_timed_is_called_measured(graph_file):
    report = sk.explain(graph_file, rows=2, measure=True)
    (plan,) = report.to_dict()["matmul"]["plans"]
    assert plan["basis"] == plan["torch_csr_basis"] == "measured"
    assert plan["scipy_basis"] != "measured"
    assert str(report).count("(predicted)") == 1
    (as_a_layer,) = report.to_dict()["layers"][0]["plans"]
    assert as_a_layer["reason"].endswith("(measured, against a prediction)")


def test_a_layer_that_takes_anothers_timings_says_so(tmp_path):
    weights = {f"{i}.weight": synthetic.pruned((64, 64), 0.9).roll(i) for i in range(2)}
    torch.save(weights, path := tmp_path / "model.pt")
    layers = sk.explain(path, rows=1, measure=True).to_dict()["layers"]
    assert [layer["plans"][0]["basis"] for layer in layers] == ["measured", "similar"]


@pytest.fixture
def hurried(monkeypatch):
    monkeypatch.setattr(matrix, "SECONDS", 0)


@pytest.mark.usefixtures("hurried")
@pytest.mark.parametrize(("dtype", "peers"), [("float64", 2), ("bfloat16", 1)])
@pytest.mark.slow
def test_bench_runs_a_huge_matrix(graph_file, capsys, dtype, peers):
    assert main(["bench", str(graph_file), "--rows", "1", "3", "--dtype", dtype, "--json"]) == 0
    facts = json.loads(capsys.readouterr().out)
    assert facts["results"] == []
    for result in facts["matmul"]["results"]:
        assert [each["correct"] for each in result["products"]] == [True] * (2 + peers)


@pytest.mark.usefixtures("hurried")
def test_bench_finds_a_wrong_product(graph_file, capsys, monkeypatch):
    monkeypatch.setattr(matrix, "matmul", lambda a, b: sk.matmul(a, b) * 1.01)
    assert main(["bench", str(graph_file), "--rows", "2"]) == 1
    first, _, tables = capsys.readouterr().out.partition("\n")
    assert ("prepared, unprepared gave a WRONG" in first, tables.count("WRONG")) == (True, 2)
