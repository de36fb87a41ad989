"""A checkpoint's tokenizer."""
