"""Triton kernels. Importing these modules imports Triton, so backends do it on first use."""
