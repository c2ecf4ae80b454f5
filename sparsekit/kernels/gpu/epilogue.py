"""What every product does to its sums: `y = sums * scale + bias`."""

import triton
import triton.language as tl
from triton.language import constexpr, tensor


@triton.jit
def load_scale_and_bias(
    scales: tensor, bias: tensor, has_bias: tensor, outputs: tensor, n_out: tensor, INT8: constexpr
) -> tuple[tensor, tensor]:
    """Load both. Call it before the main loop, which then hides the wait for them."""
    scale = tl.load(scales + outputs) if INT8 else 1.0
    offset = tl.load(bias + outputs, (outputs < n_out) & (has_bias != 0), 0.0)
    return scale, offset
