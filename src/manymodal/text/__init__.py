"""Tokenizers and chat templates; the decoding, reading and constraining of replies."""
