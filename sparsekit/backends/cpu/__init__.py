"""The backends that run only on a CPU."""
