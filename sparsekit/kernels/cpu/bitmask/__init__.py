"""The bitmask layout and its kernels."""
