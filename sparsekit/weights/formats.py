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
    is_calibrated_by_default: bool = True
    widens_to: str | None = None  # a format in which a dense copy is often faster on a CPU


FLOAT_FORMATS = (
    Format("float32", "fp32", 4),
    Format("bfloat16", "bf16", 2, widens_to="float32"),
    Format("float16", "fp16", 2, widens_to="float32"),
    Format("float64", "fp64", 8, is_calibrated_by_default=False),
)
"""Each of these is named after a torch dtype, which x and y have too."""

FORMATS = {each.name: each for each in FLOAT_FORMATS}
