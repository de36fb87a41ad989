"""The hot operations, in plain PyTorch, for CPUs and for CUDA."""
