"""Vision and audio encoders, on the same kernels as the decoder."""
