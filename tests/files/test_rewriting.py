"""`compress` drops nothing."""

import pytest
import safetensors
import safetensors.torch
import torch
from torch import nn
from torch.nn.utils import prune

import sparsekit as sk
from sparsekit.files.rewriting import rewrite

from ..helpers import pruned_linear


@pytest.fixture
def saved(tmp_path):
    """A file with a live mask, a tie, and buffers outside the state_dict, two of them tied."""
    model = nn.Sequential(prune.l1_unstructured(nn.Linear(24, 20), "weight", 0.5), pruned_linear())
    model[1].bias = model[0].bias
    model.register_buffer("table", torch.eye(9), persistent=False)
    model[0].register_buffer("table", model.table, persistent=False)
    sk.save(model, tmp_path / "model.safetensors")
    return tmp_path / "model.safetensors"


def test_a_compact_file_comes_back_the_same_even_over_itself(saved):
    before = saved.read_bytes()
    rewrite(str(saved), saved, expand=False, overwrite=True)
    assert saved.read_bytes() == before


def test_expanding_names_the_buffers_that_it_leaves_and_never_destroys_them(saved):
    facts = rewrite(str(saved), saved.with_stem("plain"), expand=True, overwrite=False)
    assert "'table', '0.table'" in facts["notes"][0]
    before = saved.read_bytes()
    for source in (saved, saved.parent):
        with pytest.raises(sk.SparsekitError, match=r"'table'.*name another file"):
            rewrite(str(source), saved, expand=True, overwrite=True)
    assert saved.read_bytes() == before


def test_a_files_metadata_outlasts_compressing_and_expanding(tmp_path):
    metadata, path = {"format": "pt", "licence": "MIT"}, tmp_path / "model.safetensors"
    safetensors.torch.save_file({"weight": torch.eye(64)}, path, metadata)
    for expand in (False, False, True):
        rewrite(str(path), path, expand, overwrite=True)
    with safetensors.safe_open(path, "pt") as file:
        assert file.metadata() == metadata
        assert torch.equal(file.get_tensor("weight"), torch.eye(64))
