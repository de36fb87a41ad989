"""The few hot operations, each in plain PyTorch (any device) and native code (CPU)."""
