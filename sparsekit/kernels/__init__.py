"""SIMD kernels in numba, over NumPy arrays and raw addresses. Nothing here imports torch."""
