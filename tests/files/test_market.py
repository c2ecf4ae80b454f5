import bz2
import gzip
import lzma

import numpy as np
import pytest
import scipy.io
import torch

import sparsekit as sk
from sparsekit.files import archive

BANNER = "%%MatrixMarket matrix coordinate real general\n"
TEXT = BANNER + "2 3 3\n1 1 1.5\n2 3 -2e-1\n1 2 40\n"
MATRIX = [[1.5, 40, 0], [0, 0, -0.2]]


def read(tmp_path, content, name="a.mtx"):
    (tmp_path / name).write_bytes(content if isinstance(content, bytes) else content.encode())
    ((found, tensor),) = sk.read_weights(tmp_path / name)
    assert found == "a"
    return tensor


@pytest.mark.parametrize(
    "content",
    [
        TEXT,
        "\ufeff" + TEXT,
        TEXT.encode("utf-16"),
        TEXT.replace("\n", "\r\n"),
        TEXT.replace("\n", "\r"),
        TEXT.strip(),
        TEXT.upper(),
        TEXT[1:],
        TEXT.replace(" ", " \t"),
        "\n% first\n" + TEXT.replace("\n", " \n\n\t% note\n# note\n  "),
        (TEXT + "% caf\xe9").encode("latin-1"),
        TEXT.replace("40", "+4.0D+1").replace("1.5", ".15e1").replace("real", "double"),
    ],
)
def test_however_it_was_saved(tmp_path, content):
    tensor = read(tmp_path, content)
    assert (tensor.is_sparse, tensor.to_dense().tolist()) == (True, MATRIX)


@pytest.mark.parametrize(
    ("name", "module"), [("a.MTX.GZ", gzip), ("a.mtx.bz2", bz2), ("a.mm.xz", lzma)]
)
def test_compressed(tmp_path, name, module, monkeypatch):
    packed = module.compress(TEXT.encode())
    assert read(tmp_path, packed, name).to_dense().tolist() == MATRIX
    assert read(tmp_path, TEXT, name).to_dense().tolist() == MATRIX  # a browser may unpack it
    with pytest.raises(sk.SparsekitError, match="cut short"):
        read(tmp_path, packed[:-9], name)
    monkeypatch.setattr(archive, "FREE_BYTES", 1000)
    with pytest.raises(sk.SparsekitError, match="grow past the limit"):
        read(tmp_path, module.compress(TEXT.encode() + b"\n" * 10**6), name)


@pytest.mark.parametrize(
    ("kind", "body", "expected"),
    [
        ("array real general", "2 2\n1\n2\n3\n4", [[1, 3], [2, 4]]),
        ("array integer symmetric", "2 2\n1\n2\n3", [[1, 2], [2, 3]]),
        ("array real skew-symmetric", "2 2\n5", [[0, -5], [5, 0]]),
        ("coordinate pattern symmetric", "2 2 2\n2 1\n2 2", [[0, 1], [1, 1]]),
        ("coordinate integer general", "1 2 2\n1 1 3\n1 1 4", [[7, 0]]),
        ("coordinate real general", "1 2 2\n1 1 -Inf\n1 2 1e-310", [[-np.inf, 1e-310]]),
        ("coordinate real general", "1 2 0", [[0, 0]]),
    ],
)
def test_every_kind(tmp_path, kind, body, expected):
    assert read(tmp_path, f"%%MatrixMarket matrix {kind}\n{body}").to_dense().tolist() == expected


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (TEXT.replace("1.5", "1,5"), "line 3, '1 1 1,5'.*decimal points"),
        (TEXT.replace("1.5", "1.5 2"), "line 3"),
        (TEXT.replace("1.5", "1.5.2"), "line 3"),
        (TEXT.replace("real", "integer"), "line 3.*integer"),
        (TEXT.replace("real", "pattern"), "line 3.*pattern"),
        (TEXT.replace("real", "complex"), "complex"),
        (TEXT.replace("matrix ", "vector "), "'vector' in place of matrix"),
        (TEXT.replace(" general", ""), "in place of general"),
        (TEXT.replace("general", "symmetric"), "not square"),
        (TEXT.replace("2 3 -", "3 3 -"), "does not fit its header"),
        (TEXT.replace("1 1 1", "0 1 1"), "does not fit its header"),
        (TEXT[len(BANNER) :], "does not start with"),
        (BANNER, "cut short"),
        (TEXT[:-7], "declares 3 entries, and has 2; it may be cut short"),
        (TEXT + "2 2 1\n", "has 4$"),
        (BANNER.replace("general", "symmetric") + "2 2 2\n1 2 1\n2 1 1\n", "mirror"),
        (BANNER + "1000000000000 3 1\n1 1 1\n", "declares a 1,000,000,000,000 x 3"),
        (BANNER + "2000000000 3 1\n1 1 1\n", "at most 16,777,216"),
        (BANNER + "3 3 1000000000000\n1 1 1\n", "and has 1;"),
    ],
)
def test_nothing_is_misread_in_silence(tmp_path, content, cause):
    with pytest.raises(sk.SparsekitError, match=rf"a\.mtx: .*{cause}"):
        read(tmp_path, content)


def test_the_outside_files(shared):
    paths = sorted((shared / "matrices" / "market").iterdir())
    assert paths
    for path in paths:
        if "complex" in path.name:
            with pytest.raises(sk.SparsekitError, match="complex"):
                next(sk.read_weights(path))
            continue
        expected = np.eye(3) if "windows" in path.name else scipy.io.mmread(path, spmatrix=False)
        expected = expected if isinstance(expected, np.ndarray) else expected.toarray()
        found = next(sk.read_weights(path))[1].to_dense()
        assert torch.equal(found.double(), torch.from_numpy(expected).double()), path.name
