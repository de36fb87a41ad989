"""PyTorch's fused CUDA kernels."""
