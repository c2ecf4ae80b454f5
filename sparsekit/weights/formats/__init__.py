"""The one table of the formats that a weight's values can have.

The command line's choices, calibration's sections, the layouts' sizes and the kernels' precisions
all come from it. It imports nothing heavy, since `sparsekit --help` reads it.
"""

import pkgutil
from dataclasses import dataclass
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from .quantized import Codec


@dataclass(frozen=True)
class Format:
    """How a weight's values are stored. A profile has a section for each format."""

    name: str
    short_name: str  # which the command line takes too
    bits: int  # of one value, or one code
    operands: str  # the torch dtype that x and y have when a CPU is calibrated
    is_calibrated_by_default: bool = True
    widens_to: str | None = None  # a format in which a dense copy is often faster on a CPU
    codec_class: str | None = None  # for a quantised format, as "module:Class"

    @property
    def is_quantized(self) -> bool:
        return self.codec_class is not None

    @property
    def value_bytes(self) -> int:
        """The bytes that a value takes by itself."""
        return -(-self.bits // 8)

    @property
    def codec(self) -> "Codec":
        """How a quantised format is rounded and read back."""
        assert self.codec_class is not None
        return pkgutil.resolve_name(self.codec_class)()


FLOAT_FORMATS = (
    Format("float32", "fp32", 32, "float32"),
    Format("bfloat16", "bf16", 16, "bfloat16", widens_to="float32"),
    Format("float16", "fp16", 16, "float16", widens_to="float32"),
    Format("float64", "fp64", 64, "float64", is_calibrated_by_default=False),
)
"""The formats that are torch dtypes, so that a plain tensor can hold a weight."""

INT8 = Format("int8", "int8", 8, "float32", codec_class=f"{__name__}.int8:Int8")
"""Codes with a scale for each row. x and y keep the layer's dtype."""

INT8_STEP = 1024  # the most columns of x that share a scale
INT8_LEVELS = 253.0  # gaps between x's codes: with their middle rounded too, they stay within 127

FORMATS = {each.name: each for each in (*FLOAT_FORMATS, INT8)}


def quantized_names() -> list[str]:
    """The values of the option `quantize`."""
    return [each.name for each in FORMATS.values() if each.is_quantized]
