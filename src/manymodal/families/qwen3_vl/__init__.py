"""Qwen3-VL, dense and MoE."""
