"""The pairs layout, for 2:4 weights, and its kernels."""
