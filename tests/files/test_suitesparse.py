"""The three forms in which the SuiteSparse Matrix Collection offers a matrix."""

import io
import tarfile

import numpy as np
import pytest
import scipy.io
import scipy.sparse

import sparsekit as sk

from .test_market import BANNER, TEXT

VALUES = [[1.5, 40, 0], [0, 0, -0.2]]
MATRIX = scipy.sparse.csc_array(np.array(VALUES))
# Fortran's fixed columns, with a small letter for each kind, as the collection writes them.
BOEING = "\n".join(
    [
        "A title".ljust(72) + "key".ljust(8),
        "".join(f"{count:14}" for count in (3, 1, 1, 1)),
        "rua".ljust(14) + "".join(f"{count:14}" for count in (2, 3, 3, 0)),
        "(40I2)".ljust(16) + "(40I2)".ljust(16) + "(8E10.1)".ljust(20),
        " 1 2 3 4",
        " 1 1 2",
        "   1.5E+00   4.0E+01  -2.0E-01\n",
    ]
)


def write_tar(path, members, mode="w:gz"):
    with tarfile.open(path, mode) as tar:
        for name, text in members.items():
            member = tarfile.TarInfo(name)
            member.size = len(text)
            tar.addfile(member, io.BytesIO(text.encode()))
    return path


def read(path):
    return {name: tensor.to_dense().tolist() for name, tensor in sk.read_weights(path)}


@pytest.mark.parametrize("mode", ["w", "w:gz", "w:xz"])
@pytest.mark.parametrize(("name", "text"), [("west.mtx", TEXT), ("west.rb", BOEING)])
def test_a_tar_file_gives_its_matrix(name, text, mode, tmp_path):
    members = {f"west/{name}": text, "west/README.txt": "x", f"west/._{name}": "x"}
    assert read(write_tar(tmp_path / "download", members, mode)) == {"west": VALUES}


def test_right_hand_sides_are_passed_over_by_name(tmp_path):
    members = {"west/west_b.mtx": BANNER + "2 1 0\n", "west/west.mtx": TEXT}
    with pytest.warns(sk.SparsekitWarning, match=r"not 'west_b\.mtx'"):
        assert read(write_tar(tmp_path / "west.tar.gz", members)) == {"west": VALUES}


@pytest.mark.parametrize("members", [{"a.mtx": TEXT, "b.mtx": TEXT}, {"model.ckpt": "x"}])
def test_any_other_tar_file_is_to_be_unpacked(members, tmp_path):
    with pytest.raises(sk.SparsekitError, match=f"tar archive of '{next(iter(members))}'.*unpack"):
        read(write_tar(tmp_path / "a.tar.gz", members))


@pytest.mark.parametrize(
    ("variables", "expected"),
    [
        ({"Problem": {"title": "x", "A": MATRIX, "b": np.ones(2)}}, {"west": VALUES}),
        ({"Problem": {"A": MATRIX != 0}}, {"west": [[1, 1, 0], [0, 0, 1]]}),
        ({"mine": MATRIX, "note": "x"}, {"west": VALUES}),
        ({"G": {"A": MATRIX}, "n": 3, "one": MATRIX[:1, :1]}, {"west": VALUES}),
        ({"Problem": {"A": 3, "graph": MATRIX}}, {"west": VALUES}),
        (
            {"G": {"in": {"A": MATRIX, "n": 3}, "B": np.eye(2)}},
            {"G.in.A": VALUES, "G.B": [[1, 0], [0, 1]]},
        ),
        ({"runs": np.array([MATRIX, "x", MATRIX], object)}, {"runs.0": VALUES, "runs.2": VALUES}),
        ({"a": MATRIX, "b": np.eye(2)}, {"a": VALUES, "b": [[1, 0], [0, 1]]}),
    ],
)
@pytest.mark.slow
def test_matlab(variables, expected, tmp_path):
    scipy.io.savemat(tmp_path / "west.mat", variables)
    assert read(tmp_path / "west.mat") == expected


def test_a_number_is_no_matrix(tmp_path):
    scipy.io.savemat(tmp_path / "a.mat", {"n": 50, "G": {"name": "x"}})
    with pytest.raises(sk.SparsekitError, match="none of its variables is a matrix"):
        read(tmp_path / "a.mat")


@pytest.mark.slow
def test_a_matlab_file_that_would_crash_scipy_is_an_error(tmp_path):
    scipy.io.savemat(path := tmp_path / "a.mat", {"a": np.ones((1, 1))})
    content = path.read_bytes()
    unknown_type = content[:-16] + b"\xff\x7f" + content[-14:]
    for damaged in (unknown_type, content[:-4]):
        path.write_bytes(damaged)
        with pytest.raises(sk.SparsekitError, match="not a whole MATLAB file"):
            read(path)


@pytest.mark.parametrize("content", [BOEING, BOEING.replace("\n", "\r\n"), BOEING.upper()])
def test_rutherford_boeing(content, tmp_path):
    (tmp_path / "west.rb").write_bytes(content.encode())
    assert read(tmp_path / "west.rb") == {"west": VALUES}
    assert "matmul" in sk.explain(tmp_path / "west.rb").to_dict()


@pytest.mark.parametrize(
    "content",
    [
        BOEING.replace("rua", "rsa"),
        BOEING.replace("E+01", "D+01"),
        BOEING.replace("  -2.0E-01", "-2.000E-01"),
        BOEING[:-12],
    ],
)
def test_what_scipy_cannot_read_is_sent_to_matrix_market(content, tmp_path):
    (tmp_path / "west.rb").write_text(content)
    with pytest.raises(sk.SparsekitError, match="take the Matrix Market download"):
        read(tmp_path / "west.rb")


@pytest.mark.parametrize("values", [[[-4e-19]], VALUES, np.arange(1, 9).reshape(2, 4) * -1e-10])
def test_a_rutherford_boeing_file_needs_all_of_its_last_value_but_no_line_end(values, tmp_path):
    scipy.io.hb_write(str(path := tmp_path / "a.rb"), scipy.sparse.csc_array(np.array(values)))
    whole = path.read_text().rstrip()
    path.write_text(whole)
    np.testing.assert_allclose(read(path)["a"], values)
    for lost in range(1, 20):
        path.write_text(whole[:-lost])
        with pytest.raises(sk.SparsekitError):
            read(path)
