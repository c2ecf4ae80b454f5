"""The public functions on a weight: `prepare`, `linear` and `matmul`."""
