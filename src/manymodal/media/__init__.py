"""Fetching and decoding of media. Everything here blocks, so it runs off the event loop."""
