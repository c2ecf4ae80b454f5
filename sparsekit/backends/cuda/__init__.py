"""The backends that run only on a GPU, and the trials that each must pass there."""
