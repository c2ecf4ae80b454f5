import pytest
import torch
from safetensors.torch import save_file

import sparsekit as sk
from sparsekit.files.matrices import read_matrix

from ..helpers import assert_product

SMTX = "3, 4, 3\n0 2 2 3 \n3 0 1 \n"
PATTERN = [[1, 0, 0, 1], [0, 0, 0, 0], [0, 1, 0, 0]]


@pytest.mark.parametrize(
    "content",
    [
        SMTX,
        "\ufeff" + SMTX,
        SMTX.replace("\n", "\r\n"),
        SMTX.replace("\n", "\r"),
        SMTX.strip(),
        "# a\n" + SMTX.replace("\n", "\n\n\t"),
    ],
)
def test_smtx_however_it_was_saved(tmp_path, content):
    (tmp_path / "a.SMTX").write_bytes(content.encode())
    assert (read_matrix(tmp_path / "a.SMTX")[1].to_dense() != 0).tolist() == PATTERN


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        ("", "empty"),
        ("3, 4\n", "first line"),
        ("version https://git-lfs.github.com/spec/v1\n", "LFS"),
        (SMTX[:-3], "cut short"),
        ("3, 4, 3\n0 2 2 3\n", "2 lines"),
        ("1, 99, 3\n0 3 \n7 20 5", "cut short"),
        (SMTX + "7\n", "4 lines"),
        (SMTX.replace("3 0 1", "4 0 1"), "column index 4"),
        (SMTX.replace("3 0 1", "-3 0 1"), "'-3'"),
        (SMTX.replace("3 0 1", "0 0 1"), "twice"),
        (SMTX.replace("3 0 1", "9" * 30 + " 0 1"), "whole numbers"),
        (SMTX.replace("0 2 2 3", "0 2 1 3"), "must rise"),
        ("1000000000000, 4, 0\n0\n", "declares"),
        ("\udcff", "whole numbers"),
    ],
)
def test_a_bad_smtx_names_the_file_and_the_cause(tmp_path, content, cause):
    (tmp_path / "bad.smtx").write_bytes(content.encode(errors="surrogateescape"))
    with pytest.raises(sk.SparsekitError, match=rf"bad\.smtx.*{cause}"):
        read_matrix(tmp_path / "bad.smtx")


@pytest.mark.slow
def test_every_dlmc_pattern_reads_and_multiplies(shared):
    paths = sorted((shared / "matrices" / "dlmc").glob("*.smtx"))
    assert paths
    for path in paths:
        weight = read_matrix(path)[1]
        assert [*weight.shape, int(weight.values().count_nonzero())] == [
            int(n) for n in path.read_text().split("\n")[0].split(",")
        ]
        packed, dense = sk.prepare(weight, backend="numba"), weight.to_dense()
        for rows in (1, 70):
            x = torch.randn(rows, weight.shape[1])
            assert_product(sk.linear(x, packed), x, dense)


def test_safetensors_gives_the_named_or_the_most_pruned_matrix(tmp_path):
    path = tmp_path / "model.safetensors"
    tensors = {
        "embedding": torch.ones(9, 9),
        "pruned": torch.eye(4).bfloat16(),
        "bias": torch.zeros(99),
        "ids": torch.zeros(9, 9).long(),
    }
    save_file(tensors, path)
    for wanted, name in [(None, "pruned"), ("embedding", "embedding")]:
        found, weight = read_matrix(path, wanted)
        assert found == name
        assert torch.equal(weight, tensors[name])
    for wanted, cause in [
        ("bias", "no matrix 'bias'.*'pruned'"),
        ("ids", "'ids' is not a matrix of float32"),
    ]:
        with pytest.raises(sk.SparsekitError, match=cause):
            read_matrix(path, wanted)
    path.write_bytes(path.read_bytes()[:-5])
    with pytest.raises(sk.SparsekitError, match=r"model\.safetensors"):
        read_matrix(path)
