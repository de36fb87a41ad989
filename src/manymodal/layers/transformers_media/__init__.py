"""Any multimodal model of transformers whose media only take the place of tokens, split into a tower and a decoder."""
