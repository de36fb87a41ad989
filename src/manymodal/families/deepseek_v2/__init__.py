"""DeepSeek-V2, V2-Lite, V2.5 and Coder-V2, and DeepSeek-V3 with its relatives."""
