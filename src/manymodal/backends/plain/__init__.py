"""Plain PyTorch: the portable path, and the definition that the others are tested against."""
