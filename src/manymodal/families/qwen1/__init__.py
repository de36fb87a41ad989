"""Qwen's first generation."""
