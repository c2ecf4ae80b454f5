import copy
import json
import weakref

import pytest
import safetensors.torch
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn

import sparsekit as sk
from sparsekit.files.compact import encodings
from sparsekit.files.compact import file as compact
from sparsekit.weights.matrix import raw_bits
from sparsekit.weights.synthetic import pruned

from ...helpers import DTYPES, assert_sparse, converted_names, mlp, pruned_linear

X = torch.linspace(-1, 1, 3 * 256).view(3, 256)


@pytest.fixture
def path(tmp_path):
    return tmp_path / "model.safetensors"


def varied():
    """With every encoding, a tie, and buffers in and out of the state_dict."""
    model = mlp()
    model[2].weight.data = pruned((256, 256), 0.995)
    model[4].weight = model[0].weight
    model.append(nn.BatchNorm1d(256)).eval()
    model.register_buffer("table", torch.rand(3), persistent=False)
    model.register_buffer("flags", torch.rand(2, 2) > 0.5)
    model.register_buffer("nothing", torch.empty(0, 4))
    return model


def assert_same(model, other):
    torch.testing.assert_close(model.state_dict(), other.state_dict(), rtol=0, atol=0)


@pytest.mark.parametrize("start", ["meta", "stock", "converted"])
def test_a_model_comes_back_equal_and_converted(start, path):
    model = varied()
    sk.save(sk.convert(copy.deepcopy(model)), path)
    target = sk.convert(varied()) if start == "converted" else varied()
    if start == "meta":
        target[4].weight = target.to("meta")[0].weight
    table, bias = target.table, target[0].bias
    with torch.inference_mode():
        assert sk.load(target, path) is target
    path.write_bytes(b"")
    assert_sparse(target, 3)
    assert_same(target, model)
    assert target[4].weight is target[0].weight
    assert torch.equal(target.table, model.table if start == "meta" else table)
    assert (target[0].bias is bias) == (start != "meta")
    target(X).sum().backward()
    assert all(parameter.grad is not None for parameter in target.parameters())


def test_the_file_does_not_depend_on_the_backend_and_saving_unpacks_nothing(path):
    contents = set()
    model = mlp()
    for backend in (None, "dense", "torch_csr", "numba_bitmask_gemm"):
        sk.save(model if backend is None else sk.convert(model, backend=backend), path)
        contents.add(path.read_bytes())
    assert len(contents) == 1
    assert all(layer.weight.backing.planned for layer in model[::2])


@pytest.mark.parametrize("dtype", DTYPES[:3])
@pytest.mark.parametrize(("sparsity", "share"), [(0.5, 0.6), (0.9, 0.2), (0.999, 0.02)])
def test_the_size_on_disk_and_a_bare_layer_in_the_files_dtype(dtype, sparsity, share, path):
    linear = pruned_linear(512, 512, sparsity=sparsity, dtype=dtype)
    sk.save(linear, path)
    assert path.stat().st_size <= share * linear.weight.nbytes
    layer = sk.load(nn.Linear(512, 512), path, backend="torch_csr")
    assert layer.plan(1).backend == "torch_csr"
    assert_same(layer, linear)


@given(
    shape=st.tuples(st.integers(1, 40), st.integers(1, 200)),
    sparsity=st.sampled_from([0, 0.3, 0.9, 0.995, 1]),
    dtype=st.sampled_from(DTYPES),
    form=st.sampled_from([torch.clone, torch.Tensor.to_sparse, lambda w: w.T.contiguous().T]),
)
def test_every_encoding_keeps_every_bit(shape, sparsity, dtype, form):
    weight, info = pruned(shape, sparsity).to(dtype), torch.finfo(dtype)
    odd = torch.tensor([torch.inf, -torch.inf, info.max, info.tiny / 4], dtype=dtype)
    weight.view(-1)[-4:] = odd[: weight.numel()]
    encoding, parts = encodings.encode(form(weight))
    back = encodings.decode(encoding, parts, shape, dtype).to_dense()
    assert (raw_bits(back) == raw_bits(weight)).all()


def test_loading_holds_one_dense_weight_at_a_time(path, monkeypatch):
    sk.save(mlp(), path)
    dense, most, expand = [], [], encodings._expanded

    def spy(*arguments):
        most.append(sum(each() is not None for each in dense))
        values = expand(*arguments)
        dense.append(weakref.ref(values))
        return values

    monkeypatch.setattr(encodings, "_expanded", spy)
    sk.load(mlp().to("meta"), path, backend="dense_packed")  # which packs from dense
    assert (len(dense), max(most)) == (3, 0)


def test_a_held_alias_sees_what_is_loaded(path):
    sk.save(saved := mlp(), path)
    model = sk.convert(mlp())
    alias = model[0].weight.data
    sk.load(model, path)
    assert torch.equal(alias, saved[0].weight)


def edited(change):
    """`change` takes the stored tensors and the manifest."""

    def damage(path):
        tensors = safetensors.torch.load(path.read_bytes())
        with safetensors.safe_open(path, "pt") as file:
            manifest = json.loads(file.metadata()["sparsekit"])
        change(tensors, manifest)
        safetensors.torch.save_file(tensors, path, {"sparsekit": json.dumps(manifest)})

    return damage


def forged(name, change):
    """Damage under a checksum that matches it."""

    def forge(tensors, manifest):
        change(tensors)
        entry = compact._entry(**manifest["tensors"][name])
        parts = {part: tensors[f"{name}:{part}"] for part in encodings.PARTS[entry.encoding]}
        for fields in manifest["tensors"].values():
            if fields["stored_as"] == name:
                fields["crc32"] = entry.checksum(parts)

    return edited(forge)


def another(change):
    def save(path):
        change(model := varied())
        sk.save(model, path)

    return save


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda path: path.unlink(), "no such file"),
        (lambda path: path.write_bytes(path.read_bytes()[:-1]), "cut short"),
        (lambda path: safetensors.torch.save_file(mlp().state_dict(), path), "ordinary tensors"),
        (another(lambda m: setattr(m[2], "bias", None)), "lacks '2.bias'"),
        (another(lambda m: m.append(nn.PReLU())), "no place for '6.weight'"),
        (another(lambda m: m.__setitem__(2, nn.Linear(256, 8))), r"'2.weight' is \(8, 256\)"),
        (another(lambda m: m.__setitem__(4, nn.Linear(256, 256))), "tied in the model"),
        (another(lambda m: setattr(m, "flags", torch.ones(2, 2))), "torch.bool in the model"),
        (edited(lambda t, m: t.pop("0.weight:mask")), "lacks data '0.weight:mask'"),
        (edited(lambda t, m: t.update(stray=torch.ones(1))), "stray data"),
        (edited(lambda t, m: t["5.running_var:values"].add_(1)), "'5.running_var' is damaged"),
        (edited(lambda t, m: m.update(version=3)), "version 3.*upgrade"),
        (edited(lambda t, m: m["tensors"]["0.bias"].update(dtype="save")), "cannot be read"),
        (edited(lambda t, m: m["tensors"]["0.bias"].update(dtype="float16")), "checksum"),
        (forged("0.weight", lambda t: t["0.weight:mask"].fill_(255)), "marks 65,536 values"),
        (forged("2.weight", lambda t: t["2.weight:columns"].add_(200)), "columns must rise"),
        (forged("2.weight", lambda t: t["2.weight:offsets"][5:6].add_(9999)), "offsets must rise"),
    ],
)
def test_a_file_that_does_not_fit_fails_before_the_model_is_changed(damage, message, path):
    sk.save(varied(), path)
    damage(path)
    model = varied()
    before = copy.deepcopy(model)
    with pytest.raises(sk.SparsekitError, match=f"model.safetensors: .*{message}"):
        sk.load(model, path)
    assert converted_names(model) == []
    assert_same(model, before)


def test_no_flipped_bit_is_loaded_as_other_values(path):
    linear = pruned_linear(16, 4, sparsity=0.6)
    sk.save(linear, path)
    content, refused = path.read_bytes(), 0
    for place in range(len(content)):
        flipped = bytearray(content)
        flipped[place] ^= 1 << place % 8
        path.write_bytes(flipped)
        try:
            assert_same(sk.load(nn.Linear(16, 4), path, backend="dense"), linear)
        except sk.SparsekitError:
            refused += 1
    assert refused > 0.95 * len(content)


def test_a_failed_save_leaves_the_old_file_and_nothing_else(path, monkeypatch):
    sk.save(mlp(), path)
    before = path.read_bytes()

    def fail(tensors, partial, metadata):
        partial.write_bytes(b"half")
        raise OSError(28, "No space left on device")

    monkeypatch.setattr(safetensors.torch, "save_file", fail)
    with pytest.raises(sk.SparsekitError, match="No space"):
        sk.save(mlp(), path)
    assert (path.read_bytes(), list(path.parent.iterdir())) == (before, [path])


def test_the_file_has_the_permissions_that_any_other_would(path):
    (usual := path.with_name("usual")).touch()
    sk.save(mlp(), path)
    assert path.stat().st_mode == usual.stat().st_mode


class Stateful(nn.Module):
    def get_extra_state(self):
        return {"step": 3}


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda path: sk.save(mlp().to("meta"), path), "no values"),
        (lambda path: sk.save(Stateful(), path), "_extra_state"),
        (lambda path: sk.save(path, mlp()), "pass a torch.nn.Module"),
        (lambda path: sk.save(mlp(), 3), "give a string"),
        (lambda path: sk.save(mlp(), path.parent), "not a file"),
        (lambda path: sk.save(mlp(), path / "deeper"), "No such file"),
    ],
)
def test_what_cannot_be_saved_is_refused(call, message, path):
    with pytest.raises(sk.SparsekitError, match=message):
        call(path)
    assert not list(path.parent.iterdir())


def test_a_write_while_saving_cannot_spoil_the_file(tmp_path, monkeypatch):
    def write_first(*args):
        for tensor in model.state_dict().values():
            tensor.add_(1)
        write(*args)

    model = nn.Sequential(
        nn.Linear(8, 8), nn.BatchNorm1d(8), sk.SparseLinear(8, 8, backend="dense")
    )
    before, write = copy.deepcopy(model.state_dict()), compact.write_safetensors
    monkeypatch.setattr(compact, "write_safetensors", write_first)
    sk.save(model, path := tmp_path / "model.safetensors")
    torch.testing.assert_close(dict(sk.read_weights(path)), dict(before), rtol=0, atol=0)


@pytest.mark.filterwarnings("ignore:no layer was converted", "ignore:.*experimental")
@pytest.mark.parametrize("shape", [(), (0, 3), (2, 4)])
@pytest.mark.parametrize(
    "dtype",
    sorted(
        {t for t in vars(torch).values() if isinstance(t, torch.dtype) and "torch.q" not in str(t)},
        key=str,
    ),
    ids=str,
)
def test_a_buffer_of_any_dtype_is_refused_or_comes_back(dtype, shape, tmp_path):
    def holding(byte):
        model, count = nn.Module(), torch.Size(shape).numel() * dtype.itemsize
        model.register_buffer(
            "b", torch.full((count,), byte, dtype=torch.uint8).view(dtype).view(shape)
        )
        return model

    try:
        sk.save(holding(1), path := tmp_path / "model.safetensors")
    except sk.SparsekitError:
        assert not list(tmp_path.iterdir())
        assert dtype not in (torch.float32, torch.int64, torch.bool, torch.float8_e8m0fnu)
    else:
        assert (sk.load(holding(0), path).b.reshape(-1).view(torch.uint8) == 1).all()
