"""Which models are in memory, and each request's way to one of them."""
