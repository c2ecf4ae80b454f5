"""What the int8 kernels share: rounding x to lines of bytes, and scaling sums into y."""
