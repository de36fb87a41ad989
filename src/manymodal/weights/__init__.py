"""A checkpoint's tensors, read lazily."""
