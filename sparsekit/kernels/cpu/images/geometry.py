"""The shapes of one convolution.

Its weight is a matrix with a row for each output channel, and a column for each *tap* and input
channel, in that order. A tap is one place in the filter. Each *position* of the output is a row of
x, and positions are counted image by image, and row by row. A signal is an image of one row.
"""

from typing import NamedTuple

from ..jit.job import Count
from ..jit.tracer import Pointer

LONGEST_SIDE = 1 << 29  # with its padding, so that a coordinate fits 32 bits


class Geometry(NamedTuple):
    images: Count
    channels: Count
    height: Count
    width: Count
    out_height: Count
    out_width: Count
    taps_down: Count
    taps_across: Count
    stride_down: Count
    stride_across: Count
    dilation_down: Count
    dilation_across: Count
    padding_top: Count
    padding_left: Count
    is_channels_last: Count  # true of both x and y, or of neither

    @classmethod
    def at(cls, words: Pointer) -> "Geometry":
        """The one that a kernel was given."""
        return cls(*(words[i] for i in range(len(cls._fields))))

    @property
    def plane(self) -> Count:
        """The pixels in one image of x."""
        return self.height * self.width

    @property
    def out_plane(self) -> Count:
        return self.out_height * self.out_width

    @property
    def positions(self) -> Count:
        return self.images * self.out_plane

    @property
    def is_pointwise(self) -> bool:
        """Whether each position takes just its own pixel."""
        steps = self.taps_down, self.taps_across, self.stride_down, self.stride_across
        return steps == (1, 1, 1, 1) and self.plane == self.out_plane
