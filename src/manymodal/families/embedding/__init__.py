"""Checkpoints in the layout of sentence-transformers."""
