"""Qwen3-Next, and Qwen3.5, which has its layers and Qwen3-VL's tower."""
