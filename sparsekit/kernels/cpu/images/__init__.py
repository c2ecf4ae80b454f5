"""Convolutions: panels that are read straight from an image, and patches for other kernels."""
