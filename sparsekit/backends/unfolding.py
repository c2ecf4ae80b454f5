"""A convolution by way of any product with rows. The image is unfolded a few megabytes at a time.

This serves the kernels that take no image: those for int8, for few rows, and for CSR.
"""

from collections.abc import Callable, Iterator

import torch
from torch import Tensor

from ..kernels.cpu.dense.transpose import transpose
from ..kernels.cpu.images.geometry import Geometry
from ..kernels.cpu.images.patches import Unfolding, unfold
from ..kernels.cpu.jit import compiler
from ..kernels.cpu.jit.target import PRECISIONS
from ..weights.matrix import dtype_name
from ..weights.memory import fresh, strides_for
from .source import runtime
from .transposing import transpose_matrices

Product = Callable[[Tensor, Tensor | None], Tensor]

PATCH_BYTES = 1 << 20  # for each thread
FEWEST_ROWS = 64  # in a part, however wide they are


def load(dtype: torch.dtype) -> None:
    for recipe in (transpose, unfold):
        compiler.load(recipe, runtime().target, PRECISIONS[dtype_name(dtype)])


def bind(
    for_rows: Callable[[int], Product],
    image: Geometry,
    shape: tuple[int, int],
    dtype: torch.dtype,
    empty: Callable[[], Tensor],
) -> Product:
    """The convolution with a weight of this shape. `empty` makes its result."""
    n_out, n_in = shape
    room = PATCH_BYTES * torch.get_num_threads() // (max(shape) * dtype.itemsize)
    groups = list(_parts(image.images, max(room // image.out_plane, 1)))
    bands = list(_parts(image.out_plane, max(room, FEWEST_ROWS)))
    counts = {images * pixels for _, images in groups for _, pixels in bands}
    products, precision = {rows: for_rows(rows) for rows in counts}, PRECISIONS[dtype_name(dtype)]

    def patches(pixels: Tensor, first: int, rows: int) -> Tensor:
        if image.is_pointwise:
            return pixels[first : first + rows]
        unfolded = fresh((rows, n_in), dtype)
        job = Unfolding(first, rows, pixels.data_ptr(), unfolded.data_ptr())
        runtime().run(unfold, [precision], job, image, size=4 * unfolded.nbytes)
        return unfolded

    def run(x: Tensor, bias: Tensor | None) -> Tensor:
        y = empty()
        for number, images in groups:
            pixels = _pixels(x, image, number, images)
            for first, count in bands:  # there are several only where a group is one image
                rows = images * count
                part = products[rows](patches(pixels, first, rows), bias)
                if image.is_channels_last:
                    start = (number * image.out_plane + first) * n_out
                    y.as_strided(part.shape, (n_out, 1), start).copy_(part)
                else:
                    start = number * image.out_plane * n_out + first
                    target = y.data_ptr() + start * dtype.itemsize
                    transpose_matrices(part, (images, count, n_out), target, image.out_plane)
        return y

    return run


def bind_pointwise(product: Product, image: Geometry, shape: tuple[int, ...]) -> Product:
    """The convolution whose x is the rows already, and whose result has this shape."""
    strides = strides_for(shape, bool(image.is_channels_last))
    rows = (image.positions, image.channels), (image.channels, 1)
    return lambda x, bias: product(x.as_strided(*rows), bias).as_strided(shape, strides).detach()


def _pixels(x: Tensor, image: Geometry, number: int, images: int) -> Tensor:
    """Some of x's images, with a row for each pixel."""
    shape = images * image.plane, image.channels
    start = int(x.storage_offset()) + number * image.plane * image.channels
    pixels = x.as_strided(shape, (image.channels, 1), start)
    if image.is_channels_last or image.plane == 1:
        return pixels
    result = fresh(shape, x.dtype)
    transpose_matrices(pixels, (images, image.channels, image.plane), result.data_ptr())
    return result


def _parts(count: int, most: int) -> Iterator[tuple[int, int]]:
    """The starts and sizes of the fewest even parts."""
    parts = -(-count // most)
    for i in range(parts):
        start = count * i // parts
        yield start, count * (i + 1) // parts - start
