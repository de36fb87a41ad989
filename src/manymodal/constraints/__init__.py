"""Limits on what a model may write, enforced token by token with llguidance."""
