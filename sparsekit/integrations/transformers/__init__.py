"""Hugging Face models. Nothing here imports transformers until it is called."""
