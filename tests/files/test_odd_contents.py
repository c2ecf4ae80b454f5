"""What a file holds beside its weights, or is called, does not keep them from being read."""

import collections
import datetime
import enum
import functools
import pathlib
import pickle
import sys
import warnings
import zoneinfo

import numpy as np
import pytest
import torch
from safetensors.torch import save_file
from torch import nn
from torch.nn.utils import prune

import sparsekit as sk
from sparsekit.files.compact import encodings
from sparsekit.files.compact import file as compact
from sparsekit.files.matrices import read_matrix
from sparsekit.host.concurrency import in_new_thread
from sparsekit.weights.synthetic import pruned

from ..helpers import READS_OLD_FORMAT, needs_old_format, pruned_linear, run_python
from .test_reading import STATE, WEIGHT, assert_equal, pickled, read, rezip

FORMATS = pytest.mark.parametrize(
    "is_zip", [True, pytest.param(False, marks=needs_old_format)], ids=["zip", "before 1.6"]
)


class Stage(enum.Enum):
    FIT = 1


class Settings(dict):
    pass


class Trap:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return open, (str(self.path), "w")


class Tagged(torch.Tensor):
    pass


def saved(content, folder, is_zip=True):
    return pickled(content, _use_new_zipfile_serialization=is_zip)(folder)


@FORMATS
def test_objects_are_passed_over(is_zip, tmp_path):
    settings = Settings(lr=0.1)
    settings.note = "a dict with attributes"
    objects = [
        *(nn.functional.relu, functools.partial(max, 1), Stage.FIT, settings),
        *(pathlib.Path("data"), datetime.datetime(2024, 1, 1), zoneinfo.ZoneInfo, range(3)),
        *(collections.defaultdict(list, a=[1]), collections.deque([1, 2], 5), frozenset([1])),
        *(np.random.RandomState(0), np.array(["a"]), np.float64(0.5), torch.__version__),
        datetime.date.fromordinal,
        nn.MSELoss() if is_zip else None,  # in the old format, weights_only refuses any module
    ]
    assert_equal(read(saved({"state_dict": STATE, "others": objects}, tmp_path, is_zip)), STATE)
    assert_equal(read(saved(Settings(model=Settings(STATE)), tmp_path, is_zip)), STATE)


@FORMATS
def test_a_dict_that_the_program_allows_and_torch_cannot_fill(is_zip, tmp_path):
    path = saved({"model": STATE, "log": Settings(lr=0.1)}, tmp_path, is_zip)
    with torch.serialization.safe_globals([Settings]):
        assert_equal(read(path), STATE)
        assert Settings in torch.serialization.get_safe_globals()


def test_numbers_as_numpy_1_wrote_them(tmp_path):
    path = saved({"model": STATE, "best": np.float64(0.9)}, tmp_path)
    rezip(lambda _, content: content.replace(b"cnumpy._core.", b"cnumpy.core."))(path)
    assert b"cnumpy.core." in path.read_bytes()
    assert_equal(read(path), STATE)


@FORMATS
def test_no_code_in_a_file_is_run_and_torch_is_left_as_strict(is_zip, tmp_path):
    allowed = set(torch.serialization.get_safe_globals())
    path = saved({"model": STATE, "args": Trap(tmp_path / "sprung")}, tmp_path, is_zip)
    assert_equal(read(path), STATE)
    assert not (tmp_path / "sprung").exists()
    assert set(torch.serialization.get_safe_globals()) == allowed


def test_another_thread_sees_no_stand_in_and_keeps_its_warnings(tmp_path, monkeypatch):
    path, load, checked = saved({"model": STATE, "stage": Stage.FIT}, tmp_path), torch.load, []

    def meanwhile():
        with pytest.raises(pickle.UnpicklingError):
            load(path)
        with pytest.raises(UserWarning):  # as the tests' own filter makes it
            warnings.warn("of another thread", stacklevel=1)
        return True

    def slow_load(*args, **kwargs):
        content = load(*args, **kwargs)
        checked.append(in_new_thread(meanwhile))
        return content

    monkeypatch.setattr(torch, "load", slow_load)
    assert_equal(read(path), STATE)
    assert checked == [True]


@pytest.mark.skipif(READS_OLD_FORMAT, reason="this torch reads it")
def test_the_old_format_is_named_where_torch_refuses_it(tmp_path):
    with pytest.raises(sk.SparsekitError, match=r"from before 1\.6.*torch\.save"):
        read(saved(STATE, tmp_path, is_zip=False))


def test_weights_inside_an_object_are_never_lost_in_silence(tmp_path):
    with pytest.warns(sk.SparsekitWarning, match="pickled layers.*Linear"):
        assert_equal(read(saved({"model": nn.Linear(2, 2), "ema": STATE}, tmp_path)), STATE)
    for content, name in [
        ({"model": nn.Linear(2, 2), "loss": torch.ones(())}, "Linear"),
        ({"a.weight": WEIGHT.as_subclass(Tagged)}, "Tagged"),
    ]:
        with pytest.raises(sk.SparsekitError, match=f"pickled '.*{name}'.*state_dict"):
            read(saved(content, tmp_path))


@pytest.mark.filterwarnings("ignore:Sparse .* tensor support is in beta")
def test_odd_tensors_are_yielded(tmp_path):
    odd = {
        "freqs": torch.ones(4, 4, dtype=torch.complex64),
        "table.weight": torch.arange(6).view(2, 3),
        "vector": torch.tensor([0.0, 2.0]).to_sparse(),
        "conv.weight": WEIGHT.view(6, 3, 2, 2).to_sparse(),
        "hybrid": WEIGHT.to_sparse(1),
        "batched": torch.ones(2, 2, 2).to_sparse_csr(),
        "count": torch.tensor(3).to_sparse(),
        "kept": (WEIGHT != 0).to_sparse(),
    }
    found = read(path := saved(STATE | odd, tmp_path))
    assert_equal(*({k: t.to_dense() for k, t in each.items()} for each in (found, STATE | odd)))
    facts = sk.explain(path).to_dict()
    assert {"a", "b", "conv"} == {layer["name"] for layer in facts["layers"]}
    assert any("'table.weight'" in note for note in facts["notes"])


def test_a_sparse_tensor_of_any_rank_has_its_indices_checked(tmp_path):
    wild = torch.sparse_coo_tensor([[9]], [1.0], (2,), check_invariants=False)
    with pytest.raises(sk.SparsekitError, match="cannot read"):
        read(saved(STATE | {"v": wild}, tmp_path))


def test_tensors_with_no_plain_values_are_left_out_by_name(tmp_path):
    with pytest.warns(sk.SparsekitWarning, match=r"Left out: 'cache' \(meta\)"):
        assert_equal(read(saved(STATE | {"cache": torch.ones(2, device="meta")}, tmp_path)), STATE)
    arrays = {name: tensor.numpy() for name, tensor in STATE.items()}
    np.savez(tmp_path / "a.npz", title="x", config=np.array({}, object), **arrays)
    with pytest.warns(sk.SparsekitWarning, match=r"Left out: 'title', 'config' \(not numbers\)"):
        assert_equal(read(tmp_path / "a.npz"), STATE)


@pytest.mark.parametrize("name", ["a.pt", "a.safetensors", "a.npz", "a.mtx", "a.pkl", "best"])
def test_a_sound_file_may_have_any_name(name, tmp_path):
    def save_arrays(state, path):
        with path.open("wb") as file:
            np.savez(file, **{key: tensor.numpy() for key, tensor in state.items()})

    for save in (torch.save, save_file, save_arrays):
        save(STATE, tmp_path / name)
        assert_equal(read(tmp_path / name), STATE)
        with pytest.raises(sk.SparsekitError, match="load it in the usual way"):
            sk.load(nn.Linear(2, 2), tmp_path / name)
    sk.save(layer := pruned_linear(), tmp_path / name)
    assert_equal(read(tmp_path / name), dict(layer.state_dict()))


@pytest.mark.parametrize(
    ("dtype", "suffix"), [(torch.int32, ""), (torch.bool, ""), (torch.float32, "_mask")]
)
def test_a_file_of_masks_is_explained_as_patterns(dtype, suffix, tmp_path):
    weights = {"fc1": pruned((30, 80), 0.9), "fc2": pruned((10, 30), 0.5)}
    masks = {f"{name}.weight{suffix}": (each != 0).to(dtype) for name, each in weights.items()}
    assert_equal(read(path := saved(masks, tmp_path)), masks)
    facts = sk.explain(path).to_dict()
    counts = {name: int(each.count_nonzero()) for name, each in weights.items()}
    assert {layer["name"]: layer["nnz"] for layer in facts["layers"]} == counts
    assert "holds masks" in facts["notes"][0]
    assert torch.equal(read_matrix(path)[1] != 0, weights["fc1"] != 0)


def test_a_lone_mask_is_a_matrix_and_no_model(tmp_path):
    np.save(tmp_path / "a.npy", np.eye(8, dtype=np.uint8))
    assert "sparsekit.prepare(weight)" in sk.explain(tmp_path / "a.npy").to_dict()["code"]


@pytest.mark.parametrize("names", [["a.weight"], ["a.weight_orig", "a.weight_mask"]])
def test_explain_leaves_a_compact_tensor_as_small_as_it_is(names, tmp_path, monkeypatch):
    shape, writer = (1024, 2**30), compact.Writer()
    for name in names:
        writer.add(name, torch.sparse_coo_tensor([[0], [5]], [1.0], shape, check_invariants=True))
        writer._manifest[name]["sparse"] = False  # as if it had been 4 TB of dense floats
    writer.add("b.weight", pruned((64, 64), 0.5, "2:4"))
    writer.write(path := tmp_path / "a.safetensors")
    monkeypatch.setattr(encodings, "_expanded", lambda *_: pytest.fail("a bitmask was expanded"))
    layers = sk.explain(path).to_dict()["layers"]
    assert [layer["nnz"] for layer in layers] == [1, 2048]
    with pytest.raises(sk.SparsekitError, match="more than this machine has"):
        read(path)


def test_running_out_of_memory_is_a_clear_error(tmp_path, monkeypatch):
    sk.save(layer := pruned_linear(), path := tmp_path / "a.safetensors")
    monkeypatch.setattr(encodings, "expect", lambda *_: torch.empty(2**60, dtype=torch.uint8))
    for use in (read, sk.explain, functools.partial(sk.load, layer)):
        with pytest.raises(sk.SparsekitError, match=r"a\.safetensors: there is not enough memory"):
            use(path)


def lines_run(function):
    """How many lines of sparsekit's a call runs: a measure of work that no clock is in."""
    count, own, before = 0, str(pathlib.Path(sk.__file__).parent), sys.gettrace()

    def trace(frame, event, _):
        nonlocal count
        count += event == "line"
        return trace if frame.f_code.co_filename.startswith(own) else None

    sys.settrace(trace)
    try:
        function()
    finally:
        sys.settrace(before)
    return count


@pytest.mark.slow
def test_work_is_linear_in_the_layers_with_masks_and_ties(tmp_path):
    def work(count):
        model = nn.Sequential(*(nn.Linear(4, 4) for _ in range(3 * count)))
        for masked, first, second in zip(model[::3], model[1::3], model[2::3], strict=True):
            prune.random_unstructured(masked, "weight", 0.5)
            second.weight = first.weight
        path, small = saved(model.state_dict(), tmp_path), tmp_path / "a.safetensors"
        uses = [lambda: read(path), lambda: sk.save(model, small)]
        uses += [lambda: sk.load(model, small, backend="dense"), lambda: sk.explain(path, rows=1)]
        return np.array([lines_run(use) for use in uses])

    work(1)
    assert (work(120) / work(12) < 10.5).all()


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="it reads Linux's peak of resident memory")
@pytest.mark.parametrize("prepare", ["sk.convert(model, backend='numba_bitmask_gemm')", "model"])
def test_saving_peaks_at_under_twice_the_file(prepare, tmp_path):
    run_python(f"""
        import copy, os, pathlib, torch, sparsekit as sk
        def kilobytes(key):
            status = pathlib.Path("/proc/self/status").read_text()
            return int(status.partition(key + ":")[2].split()[0])
        layer, path = torch.nn.Linear(768, 1024), {str(tmp_path / "a.safetensors")!r}
        layer.weight.data[torch.rand(1024, 768) < 0.7] = 0
        model = torch.nn.Sequential(*(copy.deepcopy(layer) for _ in range(60)))
        model = {prepare}
        sk.save(model[0], path)
        pathlib.Path("/proc/self/clear_refs").write_text("5")
        before = kilobytes("VmRSS")
        sk.save(model, path)
        assert (kilobytes("VmHWM") - before) * 1024 < 2 * os.path.getsize(path)
    """)
