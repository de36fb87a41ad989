"""Fetching and decoding of media. Everything here but downloading blocks, so it runs off the event loop."""
