"""Checkpoints, however they were saved."""

import gzip
import json
import pickle
import re
import shutil
import sys
import zipfile
from argparse import Namespace

import numpy as np
import pytest
import scipy.sparse
import torch
from safetensors.torch import load_file, save_file
from torch import nn
from torch.nn.utils import prune

import sparsekit as sk
from sparsekit.files import hub
from sparsekit.weights.synthetic import pruned

from ..helpers import needs_old_format

WEIGHT = pruned((6, 12), 0.5, "2:4")
STATE = {"a.weight": WEIGHT, "a.bias": torch.arange(6.0), "b.weight": pruned((3, 6), 0.5)}


def read(path):
    return dict(sk.read_weights(path))


def assert_equal(found, expected):
    torch.testing.assert_close(found, expected, rtol=0, atol=0)


@pytest.mark.parametrize(
    "name",
    [
        "prune_hooks.pt",
        "training_wrapper.pth",
        "sharded",
        "sharded/model.safetensors.index.json",
        "sparse-bitmask",
        "sparse-24-bitmask",
        "sparse-24-bitmask/model.safetensors",
    ],
)
def test_the_outside_checkpoints(shared, name):
    found = read(str(shared / "checkpoints" / name))
    expected = load_file(shared / "checkpoints" / "expected.safetensors")
    assert_equal({key.removeprefix("module."): value for key, value in found.items()}, expected)


def bitmask(**changes):
    """compressed-tensors' sparse-bitmask, with parts changed, added or (None) left out."""
    counts = (WEIGHT != 0).sum(1)
    parts = {
        "compressed": WEIGHT[WEIGHT != 0],
        "bitmask": torch.from_numpy(np.packbits((WEIGHT != 0).numpy(), 1, "little")),
        "shape": torch.tensor(WEIGHT.shape),
        "row_offsets": counts.cumsum(0) - counts,
    } | changes
    others = {name: tensor for name, tensor in STATE.items() if name != "a.weight"}
    return {f"a.{part}": tensor for part, tensor in parts.items() if tensor is not None} | others


def shards(folder, suffix=".safetensors", index=True):
    places = {}
    for i, names in enumerate([["a.weight", "a.bias"], ["b.weight"]]):
        places |= dict.fromkeys(names, file := f"model-0000{i + 1}-of-00002{suffix}")
        save = save_file if suffix == ".safetensors" else torch.save
        save({name: STATE[name] for name in names}, folder / file)
    if index:
        (folder / f"model{suffix}.index.json").write_text(json.dumps({"weight_map": places}))
    return folder


def pickled(content, name="model.pt", **how):
    def make(folder):
        torch.save(content, folder / name, **how)
        return folder / name

    return make


def tensors(content, config=None):
    def make(folder):
        save_file(content, folder / "model.safetensors")
        (folder / "config.json").write_text(json.dumps(config or {}))
        return folder

    return make


def written(name, content):
    def make(folder):
        (folder / name).write_bytes(content)
        return folder / name

    return make


def then(make, change):
    def both(folder):
        path = make(folder)
        return change(path) or path

    return both


def arrays(name, save, *content, **named):
    def make(folder):
        save(folder / name, *content, **named)
        return folder / name

    return make


def maze():
    level = {"x": 1}
    for _ in range(4):
        level = {f"k{i}": level for i in range(200)}
    return level


def rezip(change=lambda name, content: content, compression=zipfile.ZIP_STORED):
    def rewrite(path):
        with zipfile.ZipFile(path) as old:
            members = {name: old.read(name) for name in old.namelist()}
        with zipfile.ZipFile(path, "w", compression) as new:
            for name, content in members.items():
                new.writestr(name, change(name, content))

    return rewrite


def spoil(path):
    path.write_bytes(path.read_bytes().replace(WEIGHT.numpy().tobytes(), bytes(WEIGHT.nbytes)))


MASKED = {name: tensor for name, tensor in STATE.items() if name != "a.weight"}
FULL, MASK = WEIGHT + (WEIGHT == 0), (WEIGHT != 0).float()
OPTIMISER = {"state": {0: {"exp_avg": torch.ones(6, 12)}}, "param_groups": []}


@pytest.mark.parametrize(
    "make",
    [
        tensors(STATE),
        tensors(bitmask()),
        tensors(bitmask(compressed=WEIGHT[WEIGHT != 0].view(6, 6), row_offsets=None)),
        shards,
        lambda folder: shards(folder, index=False),
        lambda folder: shards(folder, ".bin"),
        pickled(STATE, "Model.PTH"),
        pytest.param(
            pickled(STATE, "pytorch_model.bin", _use_new_zipfile_serialization=False),
            marks=needs_old_format,
        ),
        then(pickled(STATE), rezip(compression=zipfile.ZIP_DEFLATED)),
        pickled({"epoch": 3, "loss": torch.ones(()), "net": STATE, "optimizer": OPTIMISER}),
        pickled({"run": {"anything": STATE}}, "last.ckpt"),
        pickled({"model": STATE, "args": Namespace(lr=0.1), "best": np.float64(0.3)}, "a.pth.tar"),
        pickled({"model": STATE, "steps": [np.dtype(code).type(3) for code in "iIlLqQ"]}),
        pickled([STATE, OPTIMISER, 7]),
        pickled({"sd": STATE, "maze": maze()}),
        then(pickled(STATE), lambda path: written("training_args.bin", b"x")(path.parent).parent),
        pickled(MASKED | {"a.weight_orig": FULL, "a.weight_mask": MASK}),
        pickled(
            MASKED
            | {"a.parametrizations.weight.original": FULL, "a.parametrizations.weight.0.mask": MASK}
        ),
        arrays("w.npz", np.savez_compressed, **{k: v.numpy() for k, v in STATE.items()}),
    ],
)
def test_every_form_gives_the_same_tensors(make, tmp_path):
    assert_equal(read(make(tmp_path)), STATE)


def test_several_models_in_one_file_keep_their_keys(tmp_path):
    found = read(pickled({"generator": STATE, "optimized": dict(STATE)})(tmp_path))
    assert sorted(found) == sorted(
        f"{key}.{name}" for key in ("generator", "optimized") for name in STATE
    )


@pytest.mark.parametrize(
    "make",
    [
        pickled({"model": STATE, "ema": {"a.weight": FULL}}),
        then(tensors(STATE), lambda f: written("pruned.safetensors", b"x")(f).parent),
    ],
)
def test_weights_that_are_passed_over_are_named(make, tmp_path):
    with pytest.warns(UserWarning, match="is read, and not '(ema|pruned)"):
        assert_equal(read(path := make(tmp_path)), STATE)
    assert "is read, and not" in sk.explain(path).to_dict()["notes"][0]


def test_the_compact_format_and_live_masks(tmp_path):
    model = nn.Sequential(nn.Linear(300, 20), nn.Linear(20, 4))
    model[0].weight.data = pruned((20, 300), 0.999)
    model.register_buffer("scratch", torch.ones(2), persistent=False)
    prune.l1_unstructured(model[1], "weight", 0.5)
    sk.save(model, tmp_path / "model.safetensors")
    prune.remove(model[1], "weight")
    assert_equal(read(tmp_path), dict(model.state_dict()))


def test_tensors_are_the_callers_own_and_outlive_the_file(tmp_path):
    for path in (pickled(STATE)(tmp_path), tensors(STATE)(tmp_path) / "model.safetensors"):
        found = read(path)
        path.write_bytes(b"")
        assert_equal(found, STATE)


@pytest.mark.parametrize("form", ["csr", "csc", "coo", "bsr", "dia"])
def test_a_sparse_file_stays_sparse(form, tmp_path):
    scipy.sparse.save_npz(tmp_path / "w.npz", scipy.sparse.csr_array(WEIGHT.numpy()).asformat(form))
    torch.save({"w": WEIGHT.to_sparse()}, tmp_path / "w.pt")
    for name in ("w.npz", "w.pt"):
        assert_equal(read(tmp_path / name), {"w": WEIGHT.to_sparse()})


def test_npy_in_any_order_of_bytes_and_axes(tmp_path):
    np.save(tmp_path / "w.v2.npy", np.asfortranarray(WEIGHT.numpy().astype(">f4")))
    assert_equal(read(tmp_path / "w.v2.npy"), {"w.v2": WEIGHT})


def cut(path):
    path.write_bytes(path.read_bytes()[:-30])


def reindex(**places):
    def change(folder):
        (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": places}))

    return change


def raw_csr(shape=(2, 2), column=1):
    parts = {"indptr": [0, 1, 1], "indices": [column], "data": [1.0], "shape": shape}
    return arrays("w.npz", np.savez, format=b"csr", **parts)


SECOND = "model-00002-of-00002.safetensors"
LFS = b"version https://git-lfs.github.com/spec/v1\noid sha256:00\nsize 9\n"
GPTQ = {"quantization_config": {"quant_method": "gptq"}}


@pytest.mark.parametrize(
    ("make", "cause"),
    [
        (lambda folder: folder / "absent.pt", "no such file"),
        (lambda folder: folder, "folder with no"),
        (written("model.q4", b"GGUF\3\0\0\0"), "GGUF file.*use the PyTorch"),
        (written("model.onnx", b"\x08\x07\x12\x07pytorch"), "ONNX graph.*use the PyTorch"),
        (then(written("a.onnx", b"\x08"), lambda path: path.parent), "only 'a.onnx', and it is an"),
        (written("model.pt", b"\n<!DOCTYPE html><title>Sign in"), "web page"),
        (written("a.mat", b"MATLAB 7.3 MAT-file"), "save it with -v7"),
        (written("notes", b"some text"), "no format that sparsekit reads"),
        (written("a.pkl", pickle.dumps(STATE)), "pickle that torch.save did not write"),
        (written("a.pkl", pickle.dumps([1], 2)), "pickle that torch.save did not write"),
        (written("a.npy.gz", gzip.compress(b"\x93NUMPY")), "compressed .npy file; decompress"),
        (written("model.pt", b""), "empty"),
        (written("model.safetensors", LFS), "Git LFS pointer"),
        (written("model.bin", b"some text"), "no torch.save file"),
        (then(pickled(STATE), cut), "cut short"),
        (then(pickled(STATE), spoil), "checksum"),
        (then(pickled(STATE), rezip(lambda n, c: c[:-8] if n.endswith("/0") else c)), "length"),
        (pickled(STATE, pickle_protocol=4), "pickle_protocol"),
        (then(tensors(STATE), lambda folder: cut(folder / "model.safetensors")), "cut short"),
        (then(arrays("w.npy", np.save, np.ones((9, 9))), cut), "not a whole .npy"),
        (then(arrays("w.npz", np.savez, w=np.ones((9, 9))), cut), "not a whole .npz"),
        (pickled(nn.Linear(2, 2)), "pickled 'torch.nn.modules.linear.Linear'.*state_dict"),
        (pickled([1, 2]), "list with no state_dict"),
        (pickled({"n": torch.tensor(6), "graphs": [WEIGHT]}), "dict with no state_dict"),
        (pickled({"n": torch.tensor(6), "graph": Namespace(a=WEIGHT)}), "pickled 'argparse"),
        (pickled({"w": torch.ones(1).expand(10**6, 10**6)}), "grow past the limit"),
        (pickled({"w": torch.ones(2, 2, device="meta")}), "meta"),
        (pickled({"w": torch.ones(2, 2, dtype=torch.complex64)}), "complex"),
        (pickled(STATE | {"a.weight_orig": FULL, "a.weight_mask": MASK}), "only one can be meant"),
        (pickled({"a.weight_orig": FULL, "a.weight_mask": MASK[:1]}), r"its mask \(1, 12\)"),
        (then(shards, lambda folder: (folder / SECOND).unlink()), f"{SECOND}' is missing"),
        (then(lambda f: shards(f, index=False), lambda f: (f / SECOND).unlink()), "is missing"),
        (then(shards, lambda f: (f / SECOND).write_bytes(LFS) and None), f"{SECOND}: .*LFS"),
        (then(shards, reindex(c=SECOND)), "lists 'c'"),
        (then(shards, reindex(c=f"../{SECOND}")), "not a file of weights beside it"),
        (then(pickled(STATE), lambda p: shutil.copy(p, p.with_name("b.pt")).parent), "name one"),
        (tensors({"a.weight": (WEIGHT * 100).to(torch.int8)}), "quantised.*int8"),
        (tensors({"a.weight": WEIGHT.to(torch.float8_e4m3fn)}), "quantised.*float8"),
        (tensors({"a.qweight": WEIGHT.int()}), "quantised"),
        (tensors(STATE, GPTQ), "quantised.*gptq"),
        (tensors({"w": torch.ones(10**12, 0)}), "declares a 1,000,000,000,000 x 0"),
        (tensors(bitmask(compressed=torch.ones(36, dtype=torch.int8))), "quantised"),
        (tensors(bitmask(weight_scale=torch.ones(1))), "quantised"),
        (tensors(bitmask(shape=None)), "lacks 'a.shape'"),
        (tensors(bitmask(shape=torch.tensor([10**12, 12]))), "for a 1000000000000 x 12"),
        (tensors(bitmask(compressed=torch.ones(35))), "marks 36 values, and it has 35"),
        (tensors(bitmask(row_offsets=torch.arange(6))), "offsets do not match"),
        (tensors({"a.weight.compressed": WEIGHT}), "0.8.1"),
        (arrays("w.npy", np.save, np.array([{}], object)), "not a whole .npy file of numbers"),
        (arrays("w.npy", np.save, np.ones((2, 2), complex)), "complex"),
        (arrays("w.npy", np.save, np.full((2, 2), 7, np.int8)), "quantised"),
        (raw_csr(column=7), "column index 7"),
        (raw_csr(shape=(2, 10**12)), "declares"),
    ],
)
def test_what_cannot_be_read_is_named_with_its_cause(make, cause, tmp_path):
    with pytest.raises(
        sk.SparsekitError, match=f"^cannot read {re.escape(str(tmp_path))}.*{cause}"
    ):
        read(make(tmp_path))


def test_only_what_looks_like_a_hub_id_is_sought_there(tmp_path, monkeypatch):
    asked = []
    monkeypatch.chdir(tmp_path)
    (tmp_path / "runs").mkdir()
    with monkeypatch.context() as patch:
        patch.setattr(hub, "download", lambda name: asked.append(name) or shards(tmp_path))
        assert_equal(read("owner/model-1.5B"), STATE)
        for typo in ("model", "runs/last", "nowhere/model.pt", "a/b/c"):
            with pytest.raises(sk.SparsekitError, match="no such file"):
                read(typo)
    assert asked == ["owner/model-1.5B"]
    monkeypatch.setitem(sys.modules, "huggingface_hub", None)
    with pytest.raises(sk.SparsekitError, match="`hub` extra"):
        read("owner/model")
