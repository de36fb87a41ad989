"""DeepSeek-V2, V2-Lite, V2.5 and Coder-V2."""
