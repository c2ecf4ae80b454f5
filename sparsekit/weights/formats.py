"""The one table of the formats that a weight's values can have.

The command line's choices, calibration's sections, the layouts' sizes and the kernels' precisions
all come from it. It imports nothing heavy, since `sparsekit --help` reads it.
"""

from dataclasses import dataclass


@dataclass(frozen=True)
class Format:
    """How a weight's values are stored. A profile has a section for each format."""

    name: str
    short_name: str  # which the command line takes too
    value_bytes: int
    operands: str  # the torch dtype that x and y have when a CPU is calibrated
    is_calibrated_by_default: bool = True
    widens_to: str | None = None  # a format in which a dense copy is often faster on a CPU
    is_quantized: bool = False


FLOAT_FORMATS = (
    Format("float32", "fp32", 4, "float32"),
    Format("bfloat16", "bf16", 2, "bfloat16", widens_to="float32"),
    Format("float16", "fp16", 2, "float16", widens_to="float32"),
    Format("float64", "fp64", 8, "float64", is_calibrated_by_default=False),
)
"""The formats that are torch dtypes, so that a plain tensor can hold a weight."""

INT8 = Format("int8", "int8", 1, "float32", is_quantized=True)
"""Codes with a scale for each row. x and y keep the layer's dtype."""

INT8_STEP = 1024  # the most columns of x that share a scale
INT8_LEVELS = 253.0  # gaps between x's codes: with their middle rounded too, they stay within 127

FORMATS = {each.name: each for each in (*FLOAT_FORMATS, INT8)}
QUANTIZED = tuple(each.name for each in FORMATS.values() if each.is_quantized)
"""The values of the option `quantize`."""
