"""Matrix Market files, through scipy.

scipy refuses harmless forms (bare-CR line ends, comments among the entries), and reads others
wrongly in silence ("1,5" as 1). So every line is checked, and scipy gets a tidy copy.
"""

import io
import re
from typing import Any

import numpy as np
import scipy.io
import scipy.sparse
import torch

from ...errors import InvalidValueError
from ..archive import Archive, check_sides, checked_sparse, first_line

_INDEX = rb"[0-9]{1,18}"
_VALUES = {
    "real": rb"[+-]?(?:(?:[0-9]++\.?[0-9]*+|\.[0-9]++)(?:[ed][+-]?[0-9]++)?|inf(?:inity)?|nan)",
    "integer": rb"[+-]?[0-9]{1,15}",  # which float64 holds exactly
    "pattern": None,
}
_SYNONYMS = {"double": "real", "unsigned-integer": "integer", "hermitian": "symmetric"}
_IDLE = rb"(?:[ \t]*+(?:[%#].*+)?\n)"  # a blank line, or a comment
# No group is repeated possessively: before Python 3.11.5, that could match wrongly.
_BANNER = re.compile(rb"(?m)^(?:[ \t]*%%?matrixmarket(.*)\n|(?!" + _IDLE + b"))")
_NOT_IDLE = re.compile(rb"(?m)^(?!" + _IDLE + b")")


def read_market(content: str, name: str) -> Archive:
    """Read a Matrix Market file. Its values come as float64, and a pattern comes as ones."""
    text = content.encode().lower() + b"\n"
    form, field, symmetry, start = _banner(text)
    value, is_sparse = _VALUES[field], form == "coordinate"
    size_at = _NOT_IDLE.search(text, start).start()  # type: ignore[union-attr]
    body_at = text.find(b"\n", size_at) + 1 or len(text)
    _check_lines(text, size_at, body_at, [_INDEX] * (2 + is_sparse), "the size")
    columns = [_INDEX] * 2 * is_sparse + ([value] if value else [])
    _check_lines(text, body_at, len(text), columns, f"an entry of a {form} {field} matrix")
    size = [int(number) for number in text[size_at:body_at].split()]
    body = re.sub(rb"(?m)^" + _IDLE + rb"|^[ \t]+", b"", text[body_at:])
    del text
    _check_size(size, symmetry, body.count(b"\n"))
    head = f"%%MatrixMarket matrix {form} {field} {symmetry}\n{' '.join(map(str, size))}\n"
    matrix: Any
    if not body:
        matrix = scipy.sparse.coo_array((size[0], size[1])) if is_sparse else np.zeros(size)
    else:
        tidy = body.translate(bytes.maketrans(b"d\t", b"e "), b"+")
        try:
            matrix = scipy.io.mmread(io.BytesIO(head.encode() + tidy), spmatrix=False)
        except (OverflowError, RuntimeError, ValueError) as error:
            cause = re.sub(r"^Line [0-9]+: ", "", first_line(error))  # that is the copy's line
            raise InvalidValueError(f"an entry does not fit its header: {cause}") from None
    if not is_sparse:
        return Archive.of_one(name, torch.from_numpy(matrix.astype(np.float64)))
    listed = matrix.nnz
    matrix.sum_duplicates()
    if matrix.nnz != listed and (symmetry != "general" or field == "pattern"):
        raise InvalidValueError(
            f"it is a {symmetry} {field} matrix that lists an entry twice, or with its mirror "
            "image, and those might or might not be meant to add up; list each once"
        )
    tensor = checked_sparse(matrix.astype(np.float32 if field == "pattern" else np.float64))
    return Archive.of_one(name, tensor, "pattern" if field == "pattern" else "matrix")


def _banner(text: bytes) -> tuple[str, str, str, int]:
    if (found := _BANNER.search(text)) is None or found[1] is None:
        raise InvalidValueError("it does not start with a %%MatrixMarket line")
    words = [_SYNONYMS.get(word, word) for word in found[1].decode(errors="replace").split()]
    if "complex" in words:
        raise InvalidValueError("its values are complex; save the real and imaginary parts apart")
    allowed = [
        ["matrix"],
        ["coordinate", "array"],
        list(_VALUES) if "coordinate" in words else ["real", "integer"],
        ["general", "symmetric", "skew-symmetric"],
    ]
    for word, choices in zip([*words, "", "", "", ""], allowed, strict=False):
        if word not in choices:
            raise InvalidValueError(f"its header has {word!r} in place of {' or '.join(choices)}")
    return words[1], words[2], words[3], found.end()


def _check_lines(text: bytes, start: int, end: int, columns: list[bytes], what: str) -> None:
    line = rb"[ \t]*+" + rb"[ \t]++".join(columns) + rb"[ \t]*+\n"
    bad = re.compile(rb"\n(?!" + line + b"|" + _IDLE + rb"|\Z)").search(text, start - 1, end)
    if bad is not None:
        at = bad.end()
        number, shown = text.count(b"\n", 0, at) + 1, text[at : at + 60].partition(b"\n")[0]
        is_comma = re.search(rb"[0-9],[0-9]", shown)
        remedy = (
            "; write decimal points, not commas, and part numbers by spaces" if is_comma else ""
        )
        raise InvalidValueError(
            f"line {number:,}, {shown.decode(errors='replace').strip()!r}, is not {what}{remedy}"
        )


def _check_size(size: list[int], symmetry: str, entries: int) -> None:
    if not size:
        raise InvalidValueError("it is cut short before the line that gives its size")
    n_out, n_in = size[:2]
    check_sides((n_out, n_in), entries)
    if symmetry != "general" and n_out != n_in:
        raise InvalidValueError(f"it is {symmetry}, but {n_out} x {n_in} is not square")
    triangle = n_out * (n_out + (1 if symmetry == "symmetric" else -1)) // 2
    declared = size[2] if len(size) == 3 else n_out * n_in if symmetry == "general" else triangle
    if declared != entries:
        short = "; it may be cut short" if entries < declared else ""
        raise InvalidValueError(f"it declares {declared:,} entries, and has {entries:,}{short}")
