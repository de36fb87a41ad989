"""DeepSeek-VL2: tiny, small and full."""
