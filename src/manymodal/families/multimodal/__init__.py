"""Any other image-text or audio-text model that transformers loads."""
