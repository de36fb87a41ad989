"""The first generation of Qwen."""
