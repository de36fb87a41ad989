"""Engines turn prompts into token ids. They know nothing of text or of families."""
