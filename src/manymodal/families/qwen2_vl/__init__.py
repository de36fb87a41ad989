"""Qwen2-VL, and what its successors share with it."""
