"""The numba kernels. Each layout has a folder, with `gemv` for few rows and `gemm` for many."""
