"""Sliced ELLPACK, for a sparse matrix times a vector."""
