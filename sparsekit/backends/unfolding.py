"""A convolution by way of any product with rows. The image is unfolded a few megabytes at a time.

This serves the kernels for few rows and for CSR, and those for int8 unless they gather the image.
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
from ..weights.memory import fresh, rows_of
from .contract import Into
from .fusion import Fusion, fused
from .source import runtime
from .transposing import transpose_matrices

PATCH_BYTES = 1 << 20  # for each thread
FEWEST_ROWS = 64  # in a part, however wide they are


def load(dtype: torch.dtype) -> None:
    for recipe in (transpose, unfold):
        compiler.load(recipe, runtime().target, PRECISIONS[dtype_name(dtype)])


def bind(
    for_rows: Callable[[int], Into],
    image: Geometry,
    shape: tuple[int, int],
    dtype: torch.dtype,
    empty: Callable[[], Tensor],
) -> Callable[..., Tensor]:
    """The convolution with a weight of this shape. `empty` makes its result."""
    n_out, n_in = shape
    is_by_pixels = image.is_channels_last or image.plane == image.out_plane == 1  # in x and in y
    room = PATCH_BYTES * torch.get_num_threads() // (max(shape) * dtype.itemsize)
    if is_by_pixels:  # only the patches take room, and a pointwise convolution has none
        room = image.positions if image.is_pointwise else room * max(shape) // n_in
    groups = list(_parts(image.images, max(room // image.out_plane, 1)))
    bands = list(_parts(image.out_plane, max(room, FEWEST_ROWS)))
    counts = {images * pixels for _, images in groups for _, pixels in bands}
    products, precision = {rows: for_rows(rows) for rows in counts}, PRECISIONS[dtype_name(dtype)]

    def parts(x: Tensor) -> Iterator[tuple[Tensor, int, int, int]]:
        """Each part's patches, its first image, how many images it has, and its first position."""
        for number, images in groups:
            pixels = _pixels(x, image, number, images)
            for first, count in bands:  # there are several only where a group is one image
                rows = images * count
                if image.is_pointwise:
                    patches = pixels[first : first + rows]
                else:
                    patches = fresh((rows, n_in), dtype)
                    job = Unfolding(first, rows, pixels.data_ptr(), patches.data_ptr())
                    runtime().run(unfold, [precision], job, image, size=4 * patches.nbytes)
                yield patches, number, images, first

    def by_pixels(x: Tensor, bias: Tensor | None, fusion: Fusion | None = None) -> Tensor:
        y = empty()
        for patches, number, _, first in parts(x):
            rows, own = patches.shape[0], fusion
            place = number * image.out_plane + first, rows, n_out
            if fusion is not None and fusion.residual is not None:
                own = fusion._replace(residual=rows_of(fusion.residual, *place))
            products[rows](patches, rows_of(y, *place), bias, own)
        return y

    def pointwise(x: Tensor, bias: Tensor | None, fusion: Fusion | None = None) -> Tensor:
        products[image.positions](x, y := empty(), bias, fusion)
        return y

    def by_planes(x: Tensor, bias: Tensor | None) -> Tensor:
        y = empty()
        for patches, number, images, first in parts(x):
            rows = patches.shape[0]
            products[rows](patches, part := fresh((rows, n_out), dtype), bias, None)
            target = y.data_ptr() + (number * image.out_plane * n_out + first) * dtype.itemsize
            transpose_matrices(part, (images, rows // images, n_out), target, image.out_plane)
        return y

    if not is_by_pixels:
        return fused(by_planes)
    return pointwise if image.is_pointwise else by_pixels


def _pixels(x: Tensor, image: Geometry, number: int, images: int) -> Tensor:
    """Some of x's images, with a row for each pixel."""
    pixels = rows_of(x, number * image.plane, images * image.plane, image.channels)
    if image.is_channels_last or image.plane == 1:
        return pixels
    result = fresh(pixels.shape, x.dtype)
    transpose_matrices(pixels, (images, image.channels, image.plane), result.data_ptr())
    return result


def _parts(count: int, most: int) -> Iterator[tuple[int, int]]:
    """The starts and sizes of the fewest even parts."""
    parts = -(-count // most)
    for i in range(parts):
        start = count * i // parts
        yield start, count * (i + 1) // parts - start
