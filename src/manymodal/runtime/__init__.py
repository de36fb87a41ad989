"""Loads models, pairs each family with an engine, and admits requests."""
