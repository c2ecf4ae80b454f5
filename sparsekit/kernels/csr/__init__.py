"""Compressed rows."""
