"""The lists layout and its kernels."""
