"""Any other image-text model that transformers loads."""
