"""Three ways to store a tensor in a file. None depends on the machine, and none loses a value."""

import contextlib
import functools
from collections.abc import Iterator, Mapping

import numpy as np
import torch
from torch import Tensor

from ...backends.source import runtime
from ...errors import InvalidValueError, KernelError
from ...kernels.cpu.csr import layout
from ...kernels.cpu.csr.from_mask import from_mask
from ...weights.filters import Filter, flattened, matrix_shape
from ...weights.matrix import (
    FLOATS,
    DenseMatrix,
    MaskedMatrix,
    Matrix,
    SparseMatrix,
    as_matrix,
    from_raw_bits,
    raw_bits,
)
from ...weights.memory import zeroed

PARTS = {
    "dense": ("values",),
    "bitmask": ("mask", "values"),
    "csr": ("offsets", "columns", "values"),
}
_WORTH_A_KERNEL = 1 << 16  # weights
_CHUNK = 1 << 18  # weights at a time, so that the indices of their non-zeros stay small


def encode(tensor: Tensor) -> tuple[str, dict[str, Tensor]]:
    """The smallest encoding, and its parts."""
    tensor = tensor.detach().cpu()
    if tensor.ndim > 1 and tensor.dtype in FLOATS and tensor.numel():
        encoding, parts = encode_matrix(matrix_of(tensor), may_index=tensor.ndim == 2)
        if tensor.ndim == 2 or encoding != "dense":
            return encoding, parts
    return "dense", {"values": tensor.to_dense().resolve_conj().resolve_neg().contiguous()}


def matrix_of(tensor: Tensor) -> Matrix:
    """A tensor of more than two dimensions is stored as a convolution's matrix is."""
    return as_matrix(tensor if tensor.ndim == 2 else flattened(tensor.to_dense().resolve_neg()))


def unflattened(matrix: Tensor, shape: tuple[int, ...]) -> Tensor:
    return matrix if len(shape) == 2 else Filter(shape[2:], ()).as_weight(matrix)


def encode_matrix(matrix: Matrix, may_index: bool = True) -> tuple[str, dict[str, Tensor]]:
    """The smallest encoding of a matrix of floats or of int8 codes, and its parts.

    What is always made dense as it is read may not be indexed, or a small file could ask for any
    amount of memory.
    """
    (n_out, n_in), nnz = matrix.shape, int(matrix.row_counts.sum())
    sizes = {
        "dense": (n_out * n_in - nnz) * matrix.dtype.itemsize,
        "bitmask": n_out * ((n_in + 7) // 8),
        "csr": 8 * (n_out + 1) + 4 * nnz if may_index and n_in < 2**31 else np.inf,
    }
    encoding = min(sizes, key=sizes.__getitem__)
    if encoding == "csr":
        return encoding, _as_csr(matrix)
    if not isinstance(matrix, DenseMatrix):
        matrix = DenseMatrix(matrix.to_dense())
    if encoding == "dense":
        return encoding, {"values": matrix.tensor.contiguous()}
    return encoding, {"mask": torch.from_numpy(matrix.mask), "values": _nonzeros(matrix)}


def _as_csr(matrix: object) -> dict[str, Tensor]:
    if isinstance(matrix, SparseMatrix):
        columns, values = matrix.columns, matrix.values
    else:
        assert isinstance(matrix, DenseMatrix)
        width = matrix.shape[1]
        columns = np.concatenate([places % width for _, places in _places(matrix.mask, width)])
        values = _nonzeros(matrix)
    return {
        "offsets": torch.from_numpy(np.concatenate([[0], matrix.row_counts.cumsum()])),
        "columns": torch.from_numpy(columns.astype(np.int32)),
        "values": values.contiguous(),
    }


def _nonzeros(matrix: DenseMatrix) -> Tensor:
    bits, done = raw_bits(matrix.tensor), 0
    values = np.empty(matrix.row_counts.sum(), bits.dtype)
    for rows, places in _places(matrix.mask, matrix.shape[1]):
        values[done : done + len(places)] = bits[rows].reshape(-1)[places]
        done += len(places)
    return from_raw_bits(values, matrix.dtype)


def _places(mask: np.ndarray, width: int) -> Iterator[tuple[slice, np.ndarray]]:
    """Yield a few rows at a time, with the places of their set bits, counted from their start."""
    height = max(1, _CHUNK // max(width, 1))
    for top in range(0, len(mask), height):
        rows = slice(top, top + height)
        present = np.unpackbits(mask[rows], axis=1, count=width, bitorder="little")
        yield rows, np.flatnonzero(present.view(bool))


def decode(
    encoding: str, parts: Mapping[str, Tensor], shape: tuple[int, ...], dtype: torch.dtype
) -> Tensor:
    values = parts["values"]
    if encoding == "dense":
        expect("values", values, dtype, shape)
        return values
    is_filter = len(shape) > 2 and encoding == "bitmask" and 0 not in shape
    if not (len(shape) == 2 or is_filter) or dtype not in (*FLOATS, torch.int8):
        raise InvalidValueError(f"{shape} of {dtype} cannot be stored as {encoding}")
    expect("values", values, dtype, (values.numel(),))
    if encoding == "bitmask":
        return unflattened(from_bitmask(parts["mask"], values, matrix_shape(shape)), shape)
    return _from_csr(parts["offsets"], parts["columns"], values, (shape[0], shape[1]))


def decode_matrix(
    encoding: str, parts: Mapping[str, Tensor], shape: tuple[int, int], dtype: torch.dtype
) -> DenseMatrix:
    """Like `decode`, but a bitmask is not made dense, unless it marks some zeros as values."""
    if encoding == "bitmask" and dtype in (*FLOATS, torch.int8):
        mask, values = parts["mask"], parts["values"]
        expect("values", values, dtype, (values.numel(),))
        if not _has_zeros(values):
            offsets = _checked_offsets(mask, len(values), shape)
            expand = functools.partial(_expanded, mask.numpy(), offsets, values, shape)
            return MaskedMatrix(mask.numpy(), offsets, values, shape[1], expand)
    return DenseMatrix(decode(encoding, parts, shape, dtype).to_dense(), owned=True)


def _has_zeros(values: Tensor) -> bool:
    """It goes by their bits, since a comparison would miss subnormals under flush-to-zero."""
    if len(values) == 0:
        return False
    bits = raw_bits(values)
    signed = bits.view(f"i{bits.itemsize}")
    return bits.min() == 0 or signed.min() == np.iinfo(signed.dtype).min  # the second is -0.0


def from_bitmask(mask: Tensor, values: Tensor, shape: tuple[int, int]) -> Tensor:
    """The dense matrix that has `values` where the bits of `mask` are set.

    `mask` is in little bit order, with its rows padded to whole bytes.
    """
    offsets = _checked_offsets(mask, len(values), shape)
    return _expanded(mask.numpy(), offsets, values, shape)


def _checked_offsets(mask: Tensor, count: int, shape: tuple[int, int]) -> np.ndarray:
    """Where each row's values start; or an error, unless the mask marks `count` in this shape."""
    n_out, n_in = shape
    expect("mask", mask, torch.uint8, (n_out, (n_in + 7) // 8))
    if n_in % 8 and (mask.numpy()[:, -1] >> n_in % 8).any():
        raise InvalidValueError("its mask has bits beyond the last column")
    offsets = np.concatenate([[0], row_counts(mask).cumsum()])
    if (marked := int(offsets[-1])) != count:
        raise InvalidValueError(f"its mask marks {marked:,} values, and it has {count:,}")
    return offsets


def _expanded(
    bits: np.ndarray, offsets: np.ndarray, values: Tensor, shape: tuple[int, int]
) -> Tensor:
    (n_out, n_in), count, dense = shape, len(values), zeroed(shape, values.dtype)
    if count and n_out * n_in >= _WORTH_A_KERNEL:
        with contextlib.suppress(KernelError):
            entries = from_mask(bits, offsets, raw_bits(values), n_in, runtime())
            layout.unpack(entries, raw_bits(dense), runtime())
            return dense
    if count:
        done, source, target = 0, raw_bits(values), raw_bits(dense)
        for rows, places in _places(bits, n_in):
            target[rows].reshape(-1)[places] = source[done : done + len(places)]
            done += len(places)
    return dense


def row_counts(mask: Tensor) -> np.ndarray:
    return np.bitwise_count(mask.numpy()).sum(1, dtype=np.int64)


def _from_csr(offsets: Tensor, columns: Tensor, values: Tensor, shape: tuple[int, int]) -> Tensor:
    expect("offsets", offsets, torch.int64, (shape[0] + 1,))
    expect("columns", columns, torch.int32, (len(values),))
    if offsets[0] != 0 or offsets[-1] != len(values) or (offsets[1:] < offsets[:-1]).any():
        raise InvalidValueError(f"its row offsets must rise from 0 to {len(values)}")
    rows = torch.repeat_interleave(offsets.diff())
    is_unsorted = (rows[1:] == rows[:-1]) & (columns[1:] <= columns[:-1])
    if is_unsorted.any() or (columns < 0).any() or (columns.long() >= shape[1]).any():
        raise InvalidValueError(f"each row's columns must rise, from 0 to at most {shape[1] - 1}")
    indices = torch.stack([rows, columns.long()])
    return torch.sparse_coo_tensor(
        indices, values, shape, device="cpu", check_invariants=False, is_coalesced=True
    )


def expect(part: str, tensor: Tensor, dtype: torch.dtype, shape: tuple[int, ...]) -> None:
    """Refuse a part that has another dtype or shape."""
    if (tensor.dtype, tuple(tensor.shape)) != (dtype, shape):
        raise InvalidValueError(
            f"its {part} should be {dtype} {shape}, not {tensor.dtype} {tuple(tensor.shape)}"
        )
