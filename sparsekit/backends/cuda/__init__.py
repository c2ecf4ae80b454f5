"""The backends that run only on a GPU, and the trial that each must pass there."""
