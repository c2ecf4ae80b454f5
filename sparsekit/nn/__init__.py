"""The drop-in layer."""
