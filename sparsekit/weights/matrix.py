"""One checked view of a weight, however it arrived."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, Any, TypeAlias

import numpy as np
import scipy.sparse
import torch

from ..errors import DtypeError, InvalidTypeError, InvalidValueError, OperandError
from ..host.concurrency import cached_property
from . import sparse_input
from .formats import FLOAT_FORMATS, FORMATS, Format
from .memory import check_memory, is_plain, is_row_major

if TYPE_CHECKING:
    from .filters import Filter

Weight: TypeAlias = torch.Tensor | np.ndarray | scipy.sparse.sparray | scipy.sparse.spmatrix

FLOATS: tuple[torch.dtype, ...] = tuple(getattr(torch, each.name) for each in FLOAT_FORMATS)

_SIGNED = {1: torch.int8, 2: torch.int16, 4: torch.int32, 8: torch.int64}
_CHUNK = 1 << 17  # weights scanned at a time, so that the temporaries stay in cache
_SMALL = 1 << 21  # bytes that are copied on one thread, since waking torch's team may take longer
_DEVICE_CHUNK = 1 << 23  # on a GPU, so that they stay small beside a layer


class Matrix(ABC):
    shape: tuple[int, int]
    dtype: torch.dtype
    device: torch.device
    layout: str
    filter: "Filter | None" = None  # if it is a convolution's weight

    @cached_property
    def format(self) -> Format:
        """How its values are stored. It raises an error for a dtype that cannot be multiplied."""
        return format_of(self.dtype)

    @property
    @abstractmethod
    def row_counts(self) -> np.ndarray:
        """How many non-zeros each row has."""

    @abstractmethod
    def to_dense(self) -> torch.Tensor:
        """The values as a dense tensor that the caller may keep."""

    def readable(self) -> torch.Tensor:
        """`to_dense`, without a copy if it is held that way. It must not be written to."""
        return self.to_dense()


class DenseMatrix(Matrix):
    """A strided tensor. Unless it is `owned`, it is the caller's, and is copied to be kept."""

    def __init__(self, tensor: torch.Tensor, owned: bool = False) -> None:
        check_memory("the weight", tensor)
        self.tensor, self.owned = tensor, owned
        self.shape = tensor.shape[0], tensor.shape[1]
        self.dtype, self.device, self.layout = tensor.dtype, tensor.device, "strided"

    @property
    def is_on_host(self) -> bool:
        return self.tensor.is_cpu

    @cached_property
    def mask(self) -> np.ndarray:
        """A bit for each weight that is not zero, in little bit order; rows are padded to bytes."""
        n_out, n_in = self.shape
        mask = np.empty((n_out, (n_in + 7) // 8), np.uint8)
        height = max(1, _CHUNK // max(n_in, 1))
        if self.tensor.is_cpu and self.dtype in FLOATS:
            # By bits, as the packers do: a comparison would miss subnormals under flush-to-zero.
            source = raw_bits(self.tensor)
            kept = source.dtype.type(np.iinfo(source.dtype).max >> 1)
        elif self.tensor.is_cpu and self.dtype is torch.int8:
            source, kept = raw_bits(self.tensor), np.uint8(0xFF)
        else:
            source, kept = (self.tensor != 0).numpy(force=True), np.True_
        for top in range(0, n_out, height):
            present = (source[top : top + height] & kept) != 0
            mask[top : top + height] = np.packbits(present, axis=1, bitorder="little")
        return mask

    @cached_property
    def row_counts(self) -> np.ndarray:
        if self.is_on_host:
            return np.bitwise_count(self.mask).sum(1, dtype=np.int64)
        counts = [part.sum(1) for part in self.presence()]
        return torch.cat(counts).numpy(force=True) if counts else np.zeros(0, np.int64)

    def presence(self, overlap: int = 0) -> Iterator[torch.Tensor]:
        """Yield where the matrix is not zero, on its own device, some rows at a time.

        Each part also has the first `overlap` rows of the next.
        """
        height = max(1, _DEVICE_CHUNK // max(self.shape[1], 1))
        for top in range(0, self.shape[0], height):
            yield self.tensor[top : top + height + overlap] != 0

    def to_dense(self) -> torch.Tensor:
        is_fit = self.owned and is_row_major(self.tensor)
        return self.tensor if is_fit else row_major_copy(self.tensor)

    def readable(self) -> torch.Tensor:
        return self.tensor


class InPlaceMatrix(DenseMatrix):
    """A strided tensor that is to be read where it lies, whatever its strides."""

    def to_dense(self) -> torch.Tensor:
        return self.tensor


class MaskedMatrix(DenseMatrix):
    """A strided matrix that is known by its mask and its non-zeros, as a compact file holds it.

    It is made dense, by `expand`, only if something asks for its tensor.
    """

    is_on_host = True

    def __init__(
        self,
        mask: np.ndarray,
        offsets: np.ndarray,
        values: torch.Tensor,
        n_in: int,
        expand: Callable[[], torch.Tensor],
    ) -> None:
        self.mask, self.values, self._expand = mask, values, expand
        self.offsets, self.row_counts = offsets, np.diff(offsets)  # as in CSR
        self.shape, self.owned = (len(mask), n_in), True
        self.dtype, self.device, self.layout = values.dtype, values.device, "strided"

    @cached_property
    def tensor(self) -> torch.Tensor:
        return self._expand()


class SparseMatrix(Matrix):
    """A private copy on the host: columns ascend within each row, and no value is zero."""

    def __init__(self, weight: Any) -> None:
        csr = sparse_input.canonical(weight)
        # The offsets and the columns with its stored zeros, if it has any.
        self.with_zeros = None if csr.data.all() else (csr.indptr.copy(), csr.indices.copy())
        csr.eliminate_zeros()
        self.shape = int(csr.shape[0]), int(csr.shape[1])
        if torch.is_tensor(weight):
            self.dtype, self.device = weight.dtype, weight.device
            self.layout = str(weight.layout).removeprefix("torch.sparse_")
        else:
            self.dtype = as_tensor(np.empty(0, weight.dtype)).dtype
            self.device = torch.device("cpu")
            self.layout = weight.format
        self.offsets, self.columns = csr.indptr.astype(np.int64), csr.indices
        self.values = as_tensor(csr.data).to(self.dtype)

    @cached_property
    def row_counts(self) -> np.ndarray:
        return np.diff(self.offsets)

    @property
    def rows(self) -> np.ndarray:
        """The row of each entry."""
        return np.repeat(np.arange(self.shape[0]), self.row_counts)

    def to_dense(self) -> torch.Tensor:
        dense = self.values.new_zeros(self.shape)
        dense[torch.from_numpy(self.rows), torch.from_numpy(self.columns)] = self.values
        return dense.to(self.device)


def as_matrix(weight: Weight) -> Matrix:
    is_scipy = scipy.sparse.issparse(weight)
    if not (is_scipy or isinstance(weight, torch.Tensor | np.ndarray)):
        raise InvalidTypeError(
            f"the weight is a {type(weight).__name__}; pass a torch tensor, an ndarray or a scipy "
            "sparse array"
        )
    if getattr(weight, "is_nested", False) or weight.ndim != 2:
        raise OperandError(
            f"the weight has {weight.ndim} dimensions; pass a matrix of shape (out, in)"
        )
    if is_scipy:
        as_tensor(np.empty(0, weight.dtype))  # refuses the dtypes that torch lacks
        matrix: Matrix = SparseMatrix(weight)
    else:
        matrix = _from_tensor(as_tensor(weight) if isinstance(weight, np.ndarray) else weight)
    if matrix.dtype.is_complex:
        raise InvalidTypeError(
            f"the weight is {dtype_name(matrix.dtype)}; pass its real and imaginary parts apart"
        )
    return matrix


def _from_tensor(tensor: torch.Tensor) -> Matrix:
    if tensor.is_meta:
        raise InvalidValueError("the weight is on the meta device and has no values; load it first")
    if tensor.is_quantized:
        raise InvalidTypeError(f"the weight is quantised ({tensor.dtype}); call dequantize() first")
    if tensor.is_mkldnn:
        return DenseMatrix(tensor.detach().to_dense(), owned=True)
    if tensor.layout != torch.strided:
        return SparseMatrix(tensor)
    plain = tensor.detach()
    if not is_plain(plain):  # a SparseLinear's weight, say
        plain = torch.empty(plain.shape, dtype=plain.dtype, device=plain.device).copy_(plain)
        return DenseMatrix(plain, owned=True)
    check_memory("the weight", plain)
    return DenseMatrix(plain.resolve_neg())


def as_tensor(array: np.ndarray) -> torch.Tensor:
    """The array's memory as a tensor, or a copy where torch cannot share it."""
    if isinstance(array, np.ma.MaskedArray):
        raise InvalidTypeError("got a masked array, whose hidden values would count; use filled(0)")
    odd_strides = any(stride < 0 or stride % max(array.itemsize, 1) for stride in array.strides)
    if odd_strides or not (array.flags.writeable and array.flags.aligned and array.dtype.isnative):
        array = array.astype(array.dtype.newbyteorder("="), order="C")
    try:
        return torch.from_numpy(np.asarray(array))
    except TypeError:
        raise InvalidTypeError(
            f"got an array of {array.dtype}; convert it with astype() to float32 or float64"
        ) from None


def row_major_copy(tensor: torch.Tensor) -> torch.Tensor:
    """A contiguous copy of a plain tensor."""
    check_memory("the weight", tensor)
    is_usual = tensor.is_cpu and tensor.dtype in FLOATS and not tensor.is_neg()
    if not (is_usual and 0 < tensor.nbytes < _SMALL):
        return tensor.clone(memory_format=torch.contiguous_format)
    copy = tensor.new_empty(tensor.shape)
    raw_bits(copy)[...] = raw_bits(tensor)
    return copy


def format_of(dtype: torch.dtype) -> Format:
    """The format of a weight that is stored in this dtype."""
    if dtype not in FLOATS:
        *names, last = (each.name for each in FLOAT_FORMATS)
        raise DtypeError(f"the weight is {dtype_name(dtype)}; make it {', '.join(names)} or {last}")
    return FORMATS[dtype_name(dtype)]


def operand_dtype(format: Format, on_gpu: bool = False) -> torch.dtype:
    """The dtype of x and y with which a format is calibrated."""
    return torch.bfloat16 if on_gpu and format.is_quantized else getattr(torch, format.operands)


def raw_bits(tensor: torch.Tensor) -> np.ndarray:
    """A CPU tensor's memory as unsigned integers. NumPy has no bfloat16."""
    return np.asarray(_Bits(tensor))


class _Bits:
    """Shows a tensor's memory to NumPy, and keeps it alive.

    `numpy()` would forbid the caller ever to resize the storage, and before NumPy 2.2.5, an array
    from DLPack cannot be written to.
    """

    def __init__(self, tensor: torch.Tensor) -> None:
        assert tensor.is_cpu
        size = tensor.element_size()
        self._tensor = tensor.view(_SIGNED[size])
        self.__array_interface__ = {
            "version": 3,
            "data": (
                self._tensor.data_ptr() or size,
                False,
            ),  # an empty one has none, but needs one
            "typestr": f"=u{size}",
            "shape": tuple(tensor.shape),
            "strides": tuple(step * size for step in tensor.stride()),
        }


def from_raw_bits(bits: np.ndarray, dtype: torch.dtype) -> torch.Tensor:
    return torch.from_numpy(bits.view(f"i{bits.itemsize}")).view(dtype)


def dtype_name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")
