"""Models in your own process, with no server. docs/library.md describes it."""
