"""Readers for the files that weights come in."""
